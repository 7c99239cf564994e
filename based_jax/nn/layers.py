"""Position-wise layers. Weights are float32 and carry their logical axes as metadata."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from based_jax.nn.axes import RULES, Axes, constrain
from pallas_kernels.core.derivatives import with_backward
from pallas_kernels.errors import UserError

INIT_STD = 0.02


def parameter(value: jax.Array, axes: Axes = (), *, decayed: bool = True) -> nnx.Param:
    """A float32 weight, with its logical axes and whether weight decay applies to it."""
    if len(axes) > value.ndim or set(axes) - {None, *RULES}:
        raise UserError(
            f"the axes {axes!r} do not suit a weight of shape {value.shape}; "
            f"give each dimension None or one of {', '.join(RULES)}"
        )
    marks: dict[str, Any] = {"axes": tuple(axes), "decayed": decayed}
    if any(axes):  # For `get_partition_spec`. Flax must not look for these names in a mesh.
        marks |= {"out_sharding": tuple(axes), **_ForLinen.MARKS}
    return nnx.Param(value.astype(jnp.float32), **marks)


class _ForLinen:
    """Flax's bridge would drop `eager_sharding`, unless a weight names a type to box it."""

    MARKS: dict[str, Any]

    @classmethod
    def from_nnx_metadata(cls, metadata: dict[str, Any]) -> Any:
        marks = metadata | cls.MARKS
        return nnx.bridge.NNXMeta(nnx.Param, marks.pop("value"), marks)


_ForLinen.MARKS = {"eager_sharding": False, "linen_meta_type": _ForLinen}


def constant(value: jax.Array) -> nnx.Param:
    """An array that is drawn once and stored with the weights. Read it through `stop_gradient`."""
    return nnx.Param(value.astype(jnp.float32), axes=(), decayed=False, constant=True)


def step_bias(rngs: nnx.Rngs, size: int) -> nnx.Param:
    """Mamba's: a bias whose softplus is log-uniform between 0.001 and 0.1."""
    step = 0.01 * 10 ** uniform(rngs, (size,), 1)
    return parameter(jnp.log(jnp.expm1(step)), decayed=False)


def head_decays(rngs: nnx.Rngs, heads: int) -> tuple[nnx.Param, nnx.Param]:
    """Mamba-2's step biases and log rates. A head remembers about 1 / (step · rate) tokens.

    Half of the draws remember a dozen tokens or fewer, and such a head may never learn to recall.
    A lone head has no other to make up for it, so it starts with a memory of 100.
    """
    bias = step_bias(rngs, heads)
    rate = jax.random.uniform(rngs.params(), (heads,), jnp.float32, 1, 16)
    if heads == 1:
        bias = parameter(jnp.log(jnp.expm1(jnp.full(1, 0.01, jnp.float32))), decayed=False)
        rate = jnp.ones_like(rate)
    return bias, parameter(jnp.log(rate), decayed=False)


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float = INIT_STD) -> jax.Array:
    return std * jax.random.normal(rngs.params(), shape, jnp.float32)


def uniform(rngs: nnx.Rngs, shape: tuple[int, ...], bound: float) -> jax.Array:
    return jax.random.uniform(rngs.params(), shape, jnp.float32, -bound, bound)


def precision_for(dtype: DTypeLike) -> str | None:
    """Float32 means float32: by default accelerators would round the operands."""
    return "highest" if jnp.dtype(dtype) == jnp.float32 else None


def _project_forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple]:
    return jnp.matmul(x, kernel, precision=precision_for(x.dtype)), (x, kernel)


def _project_backward(saved: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Autodiff forms the kernel's gradient transposed, and XLA on a CPU then transposes `dy`.

    With a plain matmul, a step of the `demo` preset takes 10% longer on two cores.
    """
    x, kernel = saved
    tokens, precision = tuple(range(x.ndim - 1)), precision_for(x.dtype)
    d_kernel = jax.lax.dot_general(x, dy, ((tokens, tokens), ((), ())), precision)
    return jnp.matmul(dy, kernel.T, precision=precision), d_kernel


_project = with_backward(_project_forward, _project_backward, lambda saved: saved)


class Dense(nnx.Module):
    """x @ kernel + bias, computed in `dtype`.

    `axes` are the logical axes of the inputs and the outputs. The kernel starts normal with `std`,
    or if `fan_in_scale` is given, uniform within fan_in_scale/√inputs.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        axes: tuple[str | None, str | None],
        *,
        bias: bool = False,
        std: float = INIT_STD,
        fan_in_scale: float | None = None,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        if min(inputs, outputs) < 1:
            raise UserError(f"a projection's sizes must be at least 1, not {inputs} and {outputs}")
        self.dtype = jnp.dtype(dtype)
        self.output_axis = None if axes[1] == "embed" else axes[1]
        if fan_in_scale is None:
            self.kernel = parameter(normal(rngs, (inputs, outputs), std), axes)
        else:
            self.kernel = parameter(
                uniform(rngs, (inputs, outputs), fan_in_scale / inputs**0.5), axes
            )
            self.kernel.set_metadata(by_fan_in=True)
        self.bias = parameter(jnp.zeros(outputs), axes[1:], decayed=False) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _project(x.astype(self.dtype), self.kernel[...].astype(self.dtype))
        if self.bias is not None:
            y += self.bias[...].astype(self.dtype)
        return constrain(y, "batch", "time", self.output_axis) if y.ndim == 3 else y


class RMSNorm(nnx.Module):
    """gain ⊙ x / √(mean(x²) + ε), in float32."""

    def __init__(self, width: int, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon
        self.gain = parameter(jnp.ones(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.gain[...]


class LayerNorm(RMSNorm):
    """`RMSNorm` of x less its mean, plus a bias."""

    def __init__(self, width: int, epsilon: float = 1e-5) -> None:
        super().__init__(width, epsilon)
        self.bias = parameter(jnp.zeros(width), decayed=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x - x.mean(-1, keepdims=True, dtype=jnp.float32)) + self.bias[...]


def dropout(x: jax.Array, rate: float, key: jax.Array | None, site: int) -> jax.Array:
    """Does nothing without a key. Each `site` draws its own mask from it."""
    if key is None or not rate:
        return x
    kept = jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x.shape)
    return jnp.where(kept, x / (1 - rate), 0)


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """In float32, so that the factor is not rounded. A factor of 1 adds nothing to a program."""
    return x if factor == 1 else x.astype(jnp.float32) * factor


@jax.checkpoint
def silu_gated(value: jax.Array, gate: jax.Array) -> jax.Array:
    """value ⊙ SiLU(gate). The backward pass makes the SiLU again, which beats storing it."""
    return value * jax.nn.silu(gate)


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    """From [..., heads · dim] to [..., heads, dim]."""
    if x.shape[-1] % heads:
        raise UserError(f"{heads} heads do not divide {x.shape[-1]} channels; change one of them")
    return x.reshape(*x.shape[:-1], heads, -1)


def merge_heads(x: jax.Array) -> jax.Array:
    """From [..., heads, dim] to [..., heads · dim]."""
    return x.reshape(*x.shape[:-2], -1)
