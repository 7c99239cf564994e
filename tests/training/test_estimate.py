"""The estimate of a step's time, on programs small enough to work out by hand."""

import jax
import jax.numpy as jnp
import pytest

from based_jax.config.loading import load_config
from based_jax.description.estimate import timeline, work
from based_jax.description.estimate.hlo import Program
from based_jax.description.estimate.summary import estimate_step
from based_jax.description.rehearsal import gpu_memory_warnings, target_warnings
from based_jax.model.loss import summed_loss
from based_jax.system.chips import Sheet, data_sheet
from tests.model.test_loss import scoring_problem

# In a second it does 1e9 FLOPs, moves 1e6 bytes of memory, sends 1e6 and runs 1e3 cycles.
SHEET = Sheet(1e-3 / timeline.PRODUCT_EFFICIENCY, 0, 1e-3 / timeline.MEMORY_EFFICIENCY, 1e-3)
GPUS, TPUS = (
    timeline.Machine(SHEET, 4),
    timeline.Machine(SHEET._replace(gigahertz=1e-6), 16, (4, 4)),
)
HELPERS = """
%row (a: f32[1000,1000], i: s32[]) -> f32[1,1000] {
  %a = f32[1000,1000]{1,0} parameter(0)
  %i = s32[] parameter(1)
  ROOT %r = f32[1,1000]{1,0} dynamic-slice(%a, %i, %i), dynamic_slice_sizes={1,1000}
}
%put (a: f32[1000,1000], r: f32[1,1000]) -> f32[1000,1000] {
  %a = f32[1000,1000]{1,0} parameter(0)
  %r = f32[1,1000]{1,0} parameter(1)
  ROOT %u = f32[1000,1000]{1,0} dynamic-update-slice(%a, %r)
}
%body (a: f32[1000,1000]) -> f32[1000,1000] {
  %a = f32[1000,1000]{1,0} parameter(0)
  ROOT %n = f32[1000,1000]{1,0} negate(%a)
}
%below_five (a: s32[]) -> pred[] {
  %a = s32[]{:T(128)} parameter(0)
  %five = s32[]{:T(128)} constant(5)
  ROOT %less = pred[]{:T(512)} compare(%a, %five), direction=LT
}
%all-reduce-scatter.1 (a: f32[1000,1000]) -> f32[250,1000] {
  %a = f32[1000,1000]{1,0:T(8,128)} parameter(0)
  %sum = f32[1000,1000]{1,0:T(8,128)} all-reduce(%a), replica_groups=[4,4]<=[16]
  ROOT %part = f32[250,1000]{1,0:T(8,128)S(1)} dynamic-slice(%sum)
}
%begin (h: bf16[1000,1000]) -> bf16[4000,1000] {
  %h = bf16[1000,1000]{1,0:T(8,128)(2,1)} parameter(0)
  %g = bf16[4000,1000]{1,0:T(8,128)(2,1)} all-gather(%h), replica_groups=[4,4]<=[16]
  ROOT %c = (bf16[4000,1000], u32[]) custom-call(%g), custom_call_target="AsyncCollectiveStart"
}
%carry (h: bf16[1000,1000]) -> bf16[1000,1000] {
  %h = bf16[1000,1000]{1,0:T(8,128)(2,1)} parameter(0)
  %g = bf16[4000,1000]{1,0:T(8,128)(2,1)} all-gather(%h), replica_groups=[4,4]<=[16]
  ROOT %p = bf16[1000,1000]{1,0:T(8,128)(2,1)} convolution(%h, %h), dim_labels=bf_io->bf
}
%end (h: bf16[1000,1000]) -> bf16[4000,1000] {
  %h = bf16[1000,1000]{1,0:T(8,128)(2,1)} parameter(0)
  %g = bf16[4000,1000]{1,0:T(8,128)(2,1)} all-gather(%h), replica_groups=[4,4]<=[16]
  ROOT %c = bf16[4000,1000] custom-call(%g), custom_call_target="AsyncCollectiveDone"
}
ENTRY %main () -> () {
  %a = f32[1000,1000]{1,0} parameter(0)
  %h = bf16[1000,1000]{1,0} parameter(1)
  %big = bf16[10000,10000]{1,0} parameter(2)
  %wide = f32[10000,10000]{1,0} parameter(3)
  %r = f32[1,1000]{1,0} parameter(4)
"""
SUMS = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
GATHER = "(bf16[1000,1000], bf16[4000,1000]) all-gather-start(%h), replica_groups={{0,1,2,3}}"
KERNEL = 'bf16[1000,1000] custom-call(%h), custom_call_target="mosaic_gpu_v2"'
NEGATE = "bf16[1000,1000] negate(%h)"


def program(*lines):
    return HELPERS + "".join(f"  %x{i} = {line}\n" for i, line in enumerate(lines)) + "}\n"


def cycles(count):
    return f'backend_config={{"window_config":{{"estimated_cycles":"{count}"}}}}'


GPU_CASES = {
    "elementwise": (["f32[1000,1000] add(%a, %h)"], {"elementwise": 10}),
    "a product": ([f"bf16[10000,10000] dot(%big, %big), {SUMS}"], {"products": 2000}),
    "one bound by memory": ([f"bf16[1000,1000] dot(%h, %h), {SUMS}"], {"products": 6}),
    "TF32": ([f"f32[10000,10000] dot(%wide, %wide), {SUMS}"], {"float32 products": 4000}),
    "true float32": (
        [f"f32[10000,10000] dot(%wide, %wide), {SUMS}, operand_precision={{highest,highest}}"],
        {"float32 products": 32000},
    ),
    "cuBLAS": (
        ['(bf16[10000,10000], s8[4]) custom-call(%big), {"lhs_contracting_dimensions":["1"]}'],
        {"products": 2000},
    ),
    "reading a row": (["f32[1,1000] fusion(%a), calls=%row"], {"elementwise": 0.008}),
    "writing a row": (["f32[1000,1000] fusion(%a, %r), calls=%put"], {"elementwise": 0.008}),
    "a loop": (
        ['f32[1000,1000] while(%a), body=%body, backend_config={"known_trip_count":{"n":"3"}}'],
        {"elementwise": 24},
    ),
    "a kernel": ([KERNEL], {"fused kernels": 4}),
    "all-reduce": (["f32[1000,1000] all-reduce(%a), replica_groups={}"], {"all-reduce": 6}),
    "part of a mesh": (
        ["f32[500,1000] reduce-scatter(%a), replica_groups=mesh['x'=3,'y'=2] {'y'}"],
        {"reduce-scatter": 2},
    ),
    "hidden": (
        [GATHER, NEGATE, "bf16[4000,1000] all-gather-done(%x0)"],
        {"slowed by collectives": 3.6, "elementwise": 4, "all-gather": 0},
    ),
    "synchronous": (
        [GATHER + ', {"is_sync":true}', NEGATE, "bf16[4000,1000] all-gather-done(%x0)"],
        {"elementwise": 4, "all-gather": 6},
    ),
    "queued": (
        [GATHER, GATHER, NEGATE, "bf16[4000,1000] all-gather-done(%x1)"],
        {"slowed by collectives": 7.2, "elementwise": 4, "all-gather": 0.8},
    ),
}
TPU_CASES = {
    "cycles": ([f"f32[1000,1000] fusion(%a), calls=%body, {cycles(500)}"], {"elementwise": 0.5}),
    "no cycles": ([f"f32[1000,1000] fusion(%a), {cycles(2**63 - 1)}"], {"elementwise": 8}),
    "a convolution": (
        ["bf16[10000,10000] convolution(%big, %big), dim_labels=bf_io->bf"],
        {"products": 2000},
    ),
    "a scan": (["s32[] while(%a), condition=%below_five, body=%body"], {"elementwise": 40}),
    "a prefetch": (["(f32[1000,1000], u32[]) copy-start(%a)", "f32[1] copy-done(%x0)"], {}),
    "both rings": (["f32[1000,1000] all-reduce(%a), replica_groups={}"], {"all-reduce": 3.75}),
    "fused": (["f32[250,1000] fusion(%a), calls=%all-reduce-scatter.1"], {"reduce-scatter": 3}),
    "spread over fusions": (
        [
            "(bf16[4000,1000], u32[]) fusion(%h), calls=%begin",
            f"bf16[1000,1000] fusion(%h), calls=%carry, {cycles(1000)}",
            "bf16[4000,1000] fusion(%h), calls=%end",
        ],
        {"products": 1, "all-gather": 5},
    ),
}


@pytest.mark.parametrize("name", GPU_CASES | TPU_CASES)
def test_seconds_are_those_worked_out_by_hand(name):
    lines, want = (GPU_CASES | TPU_CASES)[name]
    seconds = timeline.Timeline(
        Program(program(*lines)), GPUS if name in GPU_CASES else TPUS
    ).seconds
    assert {cost.kind: s for cost, s in seconds.items()} == pytest.approx(want, rel=1e-3)


def test_the_summary_adds_the_kernels_flops_and_warns():
    def summary(*lines):
        return estimate_step(program(*lines), GPUS, model_flops=1e10, kernel_flops=4e9)

    alone = summary(KERNEL)
    assert alone["estimated_step_seconds"] == pytest.approx(4 + 1)
    assert alone["estimated_mfu"] == pytest.approx(timeline.PRODUCT_EFFICIENCY / 2)
    assert not alone["warnings"]
    assert alone["estimate_error"].startswith("expect 4.27 to 5.43 s")
    waiting = summary(KERNEL, "f32[1000,1000] all-reduce(%a)")
    assert [row["cost"] for row in waiting["estimated_costs"]] == ["all-reduce", "fused kernels"]
    assert "55% of the step waits for collectives, all-reduce" in waiting["warnings"][0]
    assert "unknown length" in summary("s32[] while(%a), body=%body")["warnings"][0]


def test_a_compiled_loss_has_three_products_and_is_told_from_the_rest():
    def step(model, features, labels):
        return jax.grad(summed_loss, (0, 1))(model, features, labels), features[0] @ features[0].T

    compiled = Program(jax.jit(step).lower(*scoring_problem(2, 11)).compile().as_text())
    flops = {True: 0, False: 0}
    for instruction in sum(compiled.computations.values(), []):
        in_loss = any("model/loss.py" in file for file in compiled.source_files(instruction))
        flops[in_loss] += work.product_flops(instruction)
    assert flops == {True: 3 * 2 * 22 * 16 * 40, False: 2 * 11 * 11 * 16}


def test_a_stack_names_its_callers_files():
    compiled = Program(jax.jit(lambda x: jnp.tanh(x) @ x).lower(jnp.eye(4)).compile().as_text())
    files = compiled.source_files(compiled.entry[-1])
    assert __file__ in files and any("_pytest" in file for file in files)


@pytest.mark.parametrize(
    "fsdp, target, told",
    [(256, "v5e:16x16", "fewer than 8 rows"), (16, "v5e:16x16", ""), (8, "h100:16", "NVLink")],
)
def test_warnings_that_need_no_compiler(fsdp, target, told):
    found = "".join(target_warnings(load_config("based_1b", [f"mesh.fsdp={fsdp}"]), target))
    assert told in found and bool(found) == bool(told)


def test_a_step_that_fits_a_gpu_but_not_jaxs_share_of_it_is_warned_of():
    assert [len(gpu_memory_warnings(share)) for share in (0.7, 0.8, 1.1)] == [0, 1, 0]


def test_a_chip_does_not_get_the_sheet_of_one_whose_name_begins_its_own():
    assert data_sheet("TPU v5e") == data_sheet("TPU v5 lite") != data_sheet("TPU v5")
    assert data_sheet("TPU v4 lite") not in (data_sheet("TPU v4"), None)
    assert data_sheet("NVIDIA L4") and data_sheet("NVIDIA L40S") is None
