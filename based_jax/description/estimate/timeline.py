"""Walks through a program's schedule, with one clock for the chip and one for its links."""

import collections
import dataclasses
import math
import re
from typing import NamedTuple

from based_jax.description.estimate import work
from based_jax.description.estimate.hlo import Instruction, Program
from based_jax.system.chips import Sheet

# These three are fitted to steps on H100s; see `benchmarks/published_steps.py`. The first two are
# the shares of a data sheet's rates that good code sustains.
PRODUCT_EFFICIENCY, MEMORY_EFFICIENCY = 0.7, 0.93
# A GPU's collective is a kernel, which takes this share of the chip from other work while it runs.
COLLECTIVE_SHARE = 0.6
LAUNCH_SECONDS, HOP_SECONDS = 2e-6, 1e-6

KERNELS, SHARING = "fused kernels", "slowed by collectives"
_KERNEL_TARGETS = re.compile("mosaic_gpu|triton|tpu_custom_call|fmha")
# A TPU's prefetches, which run beside its other work, and calls that only name a buffer.
_NO_TIME_ON_TPU = re.compile("copy-start|slice-start|AllocateBuffer|ConcatBitcast|Assume")


class Machine(NamedTuple):
    """`torus` has the sides of a TPU slice, and is empty for GPUs."""

    sheet: Sheet
    chips: int
    torus: tuple[int, ...] = ()

    def product_seconds(self, flops: float) -> float:
        return flops / (PRODUCT_EFFICIENCY * 1e12 * self.sheet.bfloat16_teraflops)

    def memory_seconds(self, size: float) -> float:
        return size / (MEMORY_EFFICIENCY * 1e9 * self.sheet.memory_gigabytes)

    def link_seconds(self, size: float, group: int) -> float:
        """A group too large for one side of a torus has a ring along each side that it spans."""
        sides = sorted(self.torus, reverse=True)
        rings = 1 + sum(math.prod(sides[:count]) < group for count in range(1, len(sides)))
        rate = 1e9 * rings * (self.sheet.link_gigabytes or math.nan)
        return size / rate + HOP_SECONDS * rings * (group ** (1 / rings) - 1)


class Cost(NamedTuple):
    """A heading under which time is added up."""

    kind: str
    in_loss: bool


Seconds = dict[Cost, float]


@dataclasses.dataclass
class _Clocks:
    """One run of one computation."""

    spent: Seconds = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    now: float = 0
    links_free: float = 0

    def spend(self, cost: Cost, seconds: float) -> None:
        self.spent[cost] += seconds
        self.now += seconds

    def send(self, seconds: float) -> float:
        """When a transfer that is asked for now will end."""
        self.links_free = max(self.now, self.links_free) + seconds
        return self.links_free

    def wait(self, cost: Cost, until: float) -> None:
        self.spend(cost, max(0, until - self.now))


class Timeline:
    """The `seconds` of a whole program. Under a collective's name is the time spent waiting."""

    def __init__(self, program: Program, machine: Machine) -> None:
        self._program, self._machine = program, machine
        self.uncounted_loops = 0
        self.seconds = self._run(program.entry, in_loss=False)

    def _run(self, computation: list[Instruction], in_loss: bool) -> Seconds:
        clocks = _Clocks()
        under_way: dict[Instruction, tuple[Cost, float]] = {}
        fused_under_way: collections.deque[tuple[Cost, float]] = collections.deque()
        for step in computation:
            if step.opcode in work.NO_WORK or step.opcode.endswith("async-update"):
                continue
            if step.opcode.endswith("-done"):
                if step.operands[0] in under_way:
                    clocks.wait(*under_way.pop(step.operands[0]))
                continue
            parts = list(self._program.within(step))
            targets = " ".join(part.find('custom_call_target="(.*?)"') for part in parts)
            files = self._program.source_files(step)
            loss = in_loss or any(file.endswith("model/loss.py") for file in files)
            collective = next(filter(work.collective_kind, parts), None)
            # A TPU spreads a collective over several fusions, which do their own work meanwhile.
            carried = fused_under_way and any(map(work.product_flops, parts))
            if step.opcode in ("while", "call", "conditional"):
                for cost, seconds in self._run_inner(step, loss).items():
                    clocks.spend(cost, seconds)
            elif "AsyncCollectiveDone" in targets:
                if fused_under_way:
                    clocks.wait(*fused_under_way.popleft())
            elif collective and ("AsyncCollectiveStart" in targets or not carried):
                kind, seconds = self._transfer(step, collective)
                transfer = Cost(kind, loss), clocks.send(seconds)
                if "AsyncCollectiveStart" in targets:
                    fused_under_way.append(transfer)
                elif step.opcode.endswith("-start") and '"is_sync":true' not in step.attributes:
                    under_way[step] = transfer
                    if not self._machine.torus:
                        clocks.spend(Cost(SHARING, loss), COLLECTIVE_SHARE * seconds)
                else:
                    clocks.wait(*transfer)
            elif not (self._machine.torus and _NO_TIME_ON_TPU.search(step.opcode + targets)):
                kind, seconds = self._compute(step, parts, targets)
                clocks.spend(Cost(kind, loss), seconds)
        return clocks.spent

    def _run_inner(self, step: Instruction, in_loss: bool) -> Seconds:
        if step.opcode == "while":
            once, trips = self._run(self._program.called(step, "body"), in_loss), self._trips(step)
            return {cost: trips * seconds for cost, seconds in once.items()}
        names = re.findall(r"%([\w.-]+)", step.attributes)
        bodies = filter(None, map(self._program.computations.get, names))
        return max((self._run(body, in_loss) for body in bodies), key=lambda s: sum(s.values()))

    def _trips(self, loop: Instruction) -> int:
        if known := loop.find(r'known_trip_count":\{"n":"(\d+)'):
            return int(known)
        # Where XLA does not say, a scan's counter runs from 0 to the one constant in its test.
        test = self._program.called(loop, "condition")
        limits = [x.arguments for x in test if x.opcode == "constant" and x.arguments.isdigit()]
        if len(limits) == 1:
            return int(limits[0])
        self.uncounted_loops += 1
        return 1

    def _transfer(self, step: Instruction, collective: Instruction) -> tuple[str, float]:
        kind = str(work.collective_kind(collective))
        if "calls=%all-reduce-scatter" in step.attributes:  # A TPU's name for it.
            kind = "reduce-scatter"
        pairs = kind == "collective-permute"
        group = 2 if pairs else work.group_size(collective, self._machine.chips)
        return kind, self._machine.link_seconds(work.sent_bytes(collective, kind, group), group)

    def _compute(
        self, step: Instruction, parts: list[Instruction], targets: str
    ) -> tuple[str, float]:
        machine = self._machine
        moving = machine.memory_seconds(work.memory_bytes(self._program, step))
        if _KERNEL_TARGETS.search(targets):
            return KERNELS, max(moving, LAUNCH_SECONDS)
        products = {part: flops for part in parts if (flops := work.product_flops(part))}
        wide = any(part.operands[0].results[0].dtype == "f32" for part in products)
        kind = "float32 products" if wide else "products" if products else "elementwise"
        # The compiler writes 0, or nearly 2^63, where it has no estimate.
        cycles = int(step.find(r'"estimated_cycles":"(\d+)"') or 0)
        if machine.sheet.gigahertz and 0 < cycles < 1 << 50:
            return kind, cycles / (1e9 * machine.sheet.gigahertz)
        flops = sum(flops * self._slowdown(part) for part, flops in products.items())
        launch = 0 if machine.torus else LAUNCH_SECONDS
        return kind, max(machine.product_seconds(flops), moving, launch)

    def _slowdown(self, product: Instruction) -> int:
        """Against bfloat16. By default a GPU rounds float32 to TF32, and a TPU to bfloat16."""
        if product.operands[0].results[0].dtype != "f32":
            return 1
        if "highest" in product.attributes.lower():
            return 6 if self._machine.torus else 16
        return 1 if self._machine.torus else 2
