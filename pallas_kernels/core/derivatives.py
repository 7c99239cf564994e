"""Hand-written backward passes that leave forward mode and higher derivatives working.

`jax.custom_vjp` forbids forward mode. Here a function's derivative is instead one linear
primitive. `jvp` runs it, which differentiates the forward pass; `grad` transposes it, which runs
the hand-written backward pass and never traces the other.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from pallas_kernels.core import varying


def with_backward(
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[[Any, Any], tuple],
    arguments: Callable[[Any], tuple],
    undifferentiated: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """A function of pytrees of arrays, from its two passes, as `custom_vjp.defvjp` takes them.

    Args:
        forward: from the arguments to the result and what is saved.
        backward: from what is saved and the result's cotangent to each argument's, or None.
        arguments: from what is saved back to the arguments, so that nothing more is kept.
        undifferentiated: gives the result where no backward pass follows, in place of `forward`.
    """

    def value(*args: Any) -> Any:
        return undifferentiated(*args) if undifferentiated else forward(*args)[0]

    def derivative(args: tuple, tangents: tuple) -> tuple[Any, Any]:
        out, saved = forward(*args)
        saved, saved_tree = jax.tree.flatten(saved)
        outs, out_tree = jax.tree.flatten(out)
        flat, tree = jax.tree.flatten(tangents)
        moved = [i for i, tangent in enumerate(flat) if not isinstance(tangent, SymbolicZero)]
        moved_types = [jax.typeof(flat[i]) for i in moved]

        def push(saved: Sequence, tangents: Sequence) -> list:
            leaves = jax.tree.leaves(arguments(jax.tree.unflatten(saved_tree, saved)))
            pushed = _jvp_in(moved, lambda x: value(*jax.tree.unflatten(tree, x)), leaves, tangents)
            return jax.tree.leaves(pushed[1])

        def pull(saved: Sequence, cotangents: Sequence) -> list:
            gradients = backward(
                jax.tree.unflatten(saved_tree, saved), jax.tree.unflatten(out_tree, cotangents)
            )
            leaves = jax.tree.leaves(_spread(gradients, jax.tree.unflatten(tree, range(len(flat)))))
            # An index is left where the backward pass gave None, for what it holds constant.
            return [
                jax.numpy.zeros(x.shape, x.dtype) if isinstance(leaves[i], int) else leaves[i]
                for i, x in zip(moved, moved_types, strict=True)
            ]

        types = tuple(jax.typeof(x).to_tangent_aval() for x in outs)
        linear = _Linear(push, pull, len(saved), types)
        pushed = _linear_p.bind(*saved, *(flat[i] for i in moved), linear=linear)
        return out, jax.tree.unflatten(out_tree, pushed)

    function = jax.custom_jvp(value)
    function.defjvp(derivative, symbolic_zeros=True)
    return lambda *args: function(*varying.alike(args))


def with_reverse_mode_of(
    training: Callable[..., Any], inference: Callable[..., Any]
) -> Callable[..., Any]:
    """Runs `inference`, but `training`, which computes the same, wherever `grad` is taken.

    The results must all be floats.
    """

    def forward(*args: Any) -> tuple:
        out, pullback = jax.vjp(training, *args)
        return out, (pullback, args)

    def backward(saved: tuple, cotangents: Any) -> tuple:
        return saved[0](cotangents)

    return with_backward(forward, backward, lambda saved: saved[1], inference)


def _jvp_in(moved: list[int], function: Callable, values: Sequence, tangents: Sequence) -> tuple:
    """`jax.jvp` of `function(values)`, with `tangents` for the values at `moved` alone."""

    def of_moved(*new: jax.Array) -> Any:
        changed = dict(zip(moved, new, strict=True))
        return function([changed.get(i, value) for i, value in enumerate(values)])

    return jax.jvp(of_moved, [values[i] for i in moved], list(tangents))


def _spread(gradients: Any, like: Any) -> Any:
    """`gradients`, with a None that stands for a subtree of `like` replaced by that subtree."""
    return jax.tree.map(
        lambda gradient, part: part if gradient is None else gradient,
        gradients,
        like,
        is_leaf=lambda gradient: gradient is None,
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Linear:
    """A linear map and its transpose. Each takes the `saved` arrays first, then its own."""

    push: Callable[[Sequence, Sequence], list]
    pull: Callable[[Sequence, Sequence], list]
    saved: int
    types: tuple


def _apply(*operands: jax.Array, linear: _Linear) -> list:
    return linear.push(operands[: linear.saved], operands[linear.saved :])


def _transpose(cotangents: Sequence, *operands: Any, linear: _Linear) -> list:
    saved, tangents = operands[: linear.saved], operands[linear.saved :]
    pulled = linear.pull(saved, [ad.instantiate_zeros(x) for x in cotangents])
    wanted = map(ad.is_undefined_primal, tangents)
    return [None] * linear.saved + [x if w else None for x, w in zip(pulled, wanted, strict=True)]


def _differentiate(operands: Sequence, tangents: Sequence, linear: _Linear) -> tuple:
    moved = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    given = [tangents[i] for i in moved]
    return _jvp_in(moved, lambda x: _apply(*x, linear=linear), operands, given)


def _batch(axis: Any, operands: Sequence, dims: Sequence, linear: _Linear) -> tuple:
    if all(dim is None for dim in dims):
        return _linear_p.bind(*operands, linear=linear), [None] * len(linear.types)
    saved_dims, tangent_dims = tuple(dims[: linear.saved]), tuple(dims[linear.saved :])
    vmap = functools.partial(jax.vmap, axis_size=axis.size, spmd_axis_name=axis.spmd_name)

    def push(saved: Sequence, tangents: Sequence) -> list:
        return vmap(linear.push, (saved_dims, tangent_dims))(tuple(saved), tuple(tangents))

    def pull(saved: Sequence, cotangents: Sequence) -> list:
        pulled = vmap(linear.pull, (saved_dims, 0))(tuple(saved), cotangents)
        return [
            x.sum(axis=0) if dim is None else jax.numpy.moveaxis(x, 0, dim)
            for x, dim in zip(pulled, tangent_dims, strict=True)
        ]

    types = tuple(unmapped_aval(axis.size, 0, t, axis.explicit_mesh_axis) for t in linear.types)
    batched = _Linear(push, pull, linear.saved, types)
    return _linear_p.bind(*operands, linear=batched), [0] * len(types)


_linear_p = Primitive("derivative")
_linear_p.multiple_results = True
_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(lambda *_, linear: linear.types)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _differentiate
batching.fancy_primitive_batchers[_linear_p] = _batch
