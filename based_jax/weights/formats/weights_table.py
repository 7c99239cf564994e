"""A family's weights as a table, which both reads its tensors and writes them."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from based_jax.mixers.base import mixer_for
from based_jax.model.weights import Blueprint
from based_jax.weights.tensors import Tensor
from pallas_kernels.errors import UserError

HEAD = "lm_head.weight"
# What wraps a model puts its own name before each weight's.
_WRAPPERS = re.compile(r"^((_orig_mod|module|model|language_model|backbone)\.)+")
# Constants that the config also states, a trainer's counters, and towers that text never passes.
_UNUSED = re.compile(r"^(mtp|visual)\.|metrics|\.(inv_freq|position_ids|decay\.decay)$")


class Weight(NamedTuple):
    """One of their tensors: the transpose of `ours`, joined along the last axis.

    Attributes:
        taps: it is a depthwise convolution, and has a middle axis of 1.
        by_head: the parts alternate, a head's share of each at a time.
        offset: what they add to the stored value before they use it.
    """

    theirs: str
    ours: tuple[str, ...]
    taps: bool = False
    by_head: bool = False
    offset: int = 0


def plain(theirs: str, ours: str, offset: int = 0) -> Weight:
    return Weight(theirs, (ours,), offset=offset)


def under(owner: str, rows: Sequence[Weight]) -> list[Weight]:
    """The rows of a part that lies one level further down in our model."""
    return [row._replace(ours=tuple(f"{owner}.{name}" for name in row.ours)) for row in rows]


def linear(theirs: str, *ours: str, by_head: bool = False, taps: bool = False) -> list[Weight]:
    """A layer's matrix or taps, and its bias for the models that have one."""
    kernels, biases = (tuple(f"{name}.{part}" for name in ours) for part in ("kernel", "bias"))
    return [
        Weight(f"{theirs}.weight", kernels, taps, by_head),
        Weight(f"{theirs}.bias", biases, False, by_head),
    ]


class _Placed(NamedTuple):
    """A row at one layer of one model."""

    row: Weight
    name: str
    shapes: dict[str, tuple[int, ...]]
    heads: int

    @property
    def their_shape(self) -> tuple[int, ...]:
        first, *_ = shapes = list(self.shapes.values())
        return (sum(shape[-1] for shape in shapes), *[1] * self.row.taps, *first[-2::-1])

    def split(self, tensor: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        if self.row.offset:
            tensor = tensor.astype(np.float32) + self.row.offset
        ends = np.cumsum([shape[-1] // self.heads for shape in self.shapes.values()])
        parts = np.split(tensor.reshape(self.heads, ends[-1], -1), ends[:-1], axis=1)
        for (name, shape), part in zip(self.shapes.items(), parts, strict=True):
            yield name, part.reshape(shape[::-1]).T

    def join(self, weights: Mapping[str, np.ndarray]) -> np.ndarray:
        parts = [weights[name].T.reshape(self.heads, -1) for name in self.shapes]
        return np.concatenate(parts, axis=1).reshape(self.their_shape) - np.float32(self.row.offset)


@dataclasses.dataclass(frozen=True)
class WeightsTable:
    """Where a family keeps each of our weights.

    Attributes:
        embedding: its name, and then any other under which it may be stored.
        final_norm: the last norm's row.
        layer: what stands before a layer's number.
        block: the rows of every layer.
        mixers: the rows of each kind of mixer.
        repeats_tied: whether a tied head is written too.
        blocks: further rows of the layers that have each kind of mixer.
        alternatives: some of those layers' weights under other names, which are only read.
    """

    embedding: Sequence[str]
    final_norm: Weight
    layer: str
    block: Sequence[Weight]
    mixers: Mapping[str, Sequence[Weight]]
    repeats_tied: bool = False
    blocks: Mapping[str, Sequence[Weight]] = dataclasses.field(default_factory=dict)
    alternatives: Mapping[str, Sequence[Weight]] = dataclasses.field(default_factory=dict)

    def read(
        self, stored: Mapping[str, Tensor], blueprint: Blueprint, source: str
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Our weights, one at a time, once every name and shape has been checked."""
        unclaimed = {bare(name): name for name in stored if not _UNUSED.search(bare(name))}

        def claim(names: Sequence[str], shape: tuple[int, ...]) -> list[str]:
            found = [unclaimed.pop(bare(name)) for name in names if bare(name) in unclaimed]
            if not found:
                raise UserError(f"{source} lacks the weight {names[0]}; check its config.json")
            for name in found:
                _check(name, stored[name], shape, source)
            return found

        tables = {
            n: claim(names, blueprint.shapes[n].shape) for n, names in self._tables(blueprint)
        }
        others = [row for row in self._rows(blueprint, other=True) if bare(row.name) in unclaimed]
        covered = {name for row in others for name in row.shapes}
        usual = [row for row in self._rows(blueprint) if not covered.issuperset(row.shapes)]
        rows = [(row, claim([row.name], row.their_shape)[0]) for row in usual + others]
        if unclaimed:
            name = min(unclaimed.values())
            raise UserError(f"{source} has the unknown weight {name}; check its config.json")
        for ours, names in tables.items():
            yield ours, _one_of(names, stored, source)
        # The largest come first, while there is most room for their copies.
        for row, name in sorted(rows, key=lambda pair: -math.prod(pair[0].their_shape)):
            yield from row.split(stored[name].read())

    def write(
        self, weights: Mapping[str, np.ndarray], blueprint: Blueprint
    ) -> dict[str, np.ndarray]:
        tensors = {names[0]: weights[ours] for ours, names in self._tables(blueprint)}
        if self.repeats_tied:
            tensors.setdefault(HEAD, weights["embedding"])
        return tensors | {row.name: row.join(weights) for row in self._rows(blueprint)}

    def has_own_head(self, stored: Mapping[str, Tensor]) -> bool:
        tensors = {bare(name): tensor for name, tensor in stored.items()}
        head = tensors.get(HEAD)
        embedding = next(filter(None, (tensors.get(bare(name)) for name in self.embedding)), None)
        if not (head and embedding and head.is_plain_float and embedding.is_plain_float):
            return False
        return not np.array_equal(head.read(), embedding.read())

    def _tables(self, blueprint: Blueprint) -> list[tuple[str, Sequence[str]]]:
        if blueprint.config.tied_head:
            return [("embedding", [*self.embedding, HEAD])]
        return [("embedding", self.embedding), ("head", [HEAD])]

    def _rows(self, blueprint: Blueprint, other: bool = False) -> Iterator[_Placed]:
        def placed(rows: Sequence[Weight], theirs: str, ours: str, heads: int) -> Iterator[_Placed]:
            for row in rows:
                if ours + row.ours[0] in blueprint.shapes:
                    shapes = {ours + n: blueprint.shapes[ours + n].shape for n in row.ours}
                    yield _Placed(row, theirs + row.theirs, shapes, heads if row.by_head else 1)

        yield from placed([] if other else [self.final_norm], "", "", 1)
        for index, name in enumerate(blueprint.config.layer_names):
            mixer, theirs = blueprint.config.mixers[name], f"{self.layer}.{index}."
            kind, heads = mixer_for(mixer).kind, getattr(mixer, "heads", 1)
            rows = [*self.block, *self.blocks.get(kind, ()), *under("mixer", self.mixers[kind])]
            if other:
                rows = list(self.alternatives.get(kind, ()))
            yield from placed(rows, theirs, f"blocks.{index}.", heads)


def bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _check(name: str, tensor: Tensor, shape: tuple[int, ...], source: str) -> None:
    if not tensor.is_plain_float:
        raise UserError(
            f"{source}: {name} is of type {tensor.type}, and quantised weights are not "
            "implemented; load the model that it was made from"
        )
    if tensor.shape != shape:
        raise UserError(
            f"{source} has {name} of shape {tensor.shape}, but its config implies {shape}"
        )


def _one_of(names: Sequence[str], stored: Mapping[str, Tensor], source: str) -> np.ndarray:
    first = stored[names[0]].read()
    if not all(np.array_equal(stored[name].read(), first) for name in names[1:]):
        raise UserError(f"{source}: {' and '.join(names)} should be tied, but differ")
    return first
