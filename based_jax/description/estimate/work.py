"""The FLOPs and bytes of one instruction."""

import math
import re

from based_jax.description.estimate.hlo import Instruction, Program

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
NO_WORK = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "add-dependency", "partition-id", "replica-id"),
}
_READS_A_PART = ("slice", "dynamic-slice", "gather")
# For each, the operand that holds the new values.
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}


def product_flops(instruction: Instruction) -> int:
    """Two for each multiplication of a matrix product, and 0 for any other instruction."""
    if instruction.opcode == "convolution":
        terms = _convolution_terms(instruction)
    elif summed := instruction.find(r'lhs_contracting_dim\w+"?[=:]([{\[].*?[}\]])'):
        left = instruction.operands[0].results[0].shape
        terms = math.prod(left[int(axis)] for axis in re.findall(r"\d+", summed))
    else:
        return 0
    return 2 * terms * instruction.results[0].size


def _convolution_terms(instruction: Instruction) -> int:
    """The terms in one output's sum. The TPU compiler writes every product as a convolution."""
    labels = instruction.find(r"dim_labels=(\w+)->").split("_")
    image, kernel = (
        dict(zip(names, operand.results[0].shape, strict=True))
        for names, operand in zip(labels, instruction.operands, strict=True)
    )
    # A dilated axis is a batch axis: its window meets one real entry.
    dilated = instruction.integers(r"lhs_dilate=([\dx]+)")
    batch = {str(axis) for axis, step in enumerate(dilated) if step > 1}
    summed = (axis for axis in kernel if axis.isdigit() and axis not in batch)
    return kernel["i"] * math.prod(min(image[axis], kernel[axis]) for axis in summed)


def memory_bytes(program: Program, instruction: Instruction) -> float:
    """What it reads and writes, each array once. A slice touches only its own part."""
    body = program.called(instruction)
    if not body:
        operands = instruction.operands
        return _written(instruction) + sum(_read_by(instruction, x) for x in operands)
    return _written(body[-1]) + sum(_read(x) for x in body if x.opcode == "parameter")


def _read(array: Instruction) -> float:
    parts = sum(_read_by(user, array) for user in array.users)
    return min(array.bytes, parts) if array.users else array.bytes


def _read_by(user: Instruction, array: Instruction) -> float:
    if user.opcode == "bitcast":
        return _read(user)
    if user.operands[0] is array and user.opcode in _READS_A_PART:
        return user.bytes
    if user.operands[0] is array and user.opcode in _WRITES_A_PART:
        return _written(user) if user.opcode == "scatter" else 0
    return array.bytes


def _written(result: Instruction) -> float:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.opcode in _WRITES_A_PART:
        return result.operands[_WRITES_A_PART[result.opcode]].bytes
    return result.bytes


def collective_kind(instruction: Instruction) -> str | None:
    kind = instruction.opcode.removesuffix("-start")
    return kind if kind in COLLECTIVES else None


def group_size(collective: Instruction, chips: int) -> int:
    """How many chips take part together. XLA has three ways to write that."""
    if mesh := collective.find(r"replica_groups=mesh\[(.*?)\]"):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", collective.find(r"groups=mesh.*?\{(.*?)\}"))
        return math.prod(int(part or sizes[name]) for name, part in axes)
    if size := collective.find(r"replica_groups=\[\d+,(\d+)\]"):
        return int(size)
    return len(collective.integers(r"replica_groups=\{\{(.*?)\}")) or chips


def sent_bytes(collective: Instruction, kind: str, group: int) -> float:
    """What each chip sends, on a ring of `group`."""
    held = sum(operand.bytes for operand in collective.operands)
    others = (group - 1) / group
    shares = {"all-gather": group - 1, "all-reduce": 2 * others, "collective-permute": 1}
    return held * shares.get(kind, others)
