"""Position-wise layers. Weights are float32 and carry their logical axes as metadata."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from based_jax.sharding import Axes, constrain

INIT_STD = 0.02


def parameter(value: jax.Array, axes: Axes = (), *, decayed: bool = True) -> nnx.Param:
    """A weight, with its logical axes and whether weight decay applies to it."""
    return nnx.Param(value, axes=tuple(axes), decayed=decayed)


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float = INIT_STD) -> jax.Array:
    return std * jax.random.normal(rngs.params(), shape, jnp.float32)


def uniform(rngs: nnx.Rngs, shape: tuple[int, ...], bound: float) -> jax.Array:
    return jax.random.uniform(rngs.params(), shape, jnp.float32, -bound, bound)


def precision_for(dtype: DTypeLike) -> str | None:
    """Float32 means float32: by default accelerators would round the operands."""
    return "highest" if jnp.dtype(dtype) == jnp.float32 else None


@jax.custom_vjp
def _project(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.matmul(x, kernel, precision=precision_for(x.dtype))


def _project_backward(saved: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Autodiff forms the kernel's gradient transposed, and XLA on a CPU then transposes `dy`."""
    x, kernel = saved
    tokens, precision = tuple(range(x.ndim - 1)), precision_for(x.dtype)
    d_kernel = jax.lax.dot_general(x, dy, ((tokens, tokens), ((), ())), precision)
    return jnp.matmul(dy, kernel.T, precision=precision), d_kernel


_project.defvjp(lambda x, kernel: (_project(x, kernel), (x, kernel)), _project_backward)


class Dense(nnx.Module):
    """x @ kernel + bias, computed in `dtype`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        axes: tuple[str | None, str | None],
        *,
        bias: bool = False,
        std: float = INIT_STD,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.dtype = jnp.dtype(dtype)
        self.output_axis = None if axes[1] == "embed" else axes[1]
        self.kernel = parameter(normal(rngs, (inputs, outputs), std), axes)
        self.bias = parameter(jnp.zeros(outputs), axes[1:], decayed=False) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _project(x.astype(self.dtype), self.kernel[...].astype(self.dtype))
        if self.bias is not None:
            y += self.bias[...].astype(self.dtype)
        return constrain(y, "batch", "time", self.output_axis) if y.ndim == 3 else y


class RMSNorm(nnx.Module):
    """gain ⊙ x / √(mean(x²) + ε), in float32."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.epsilon = epsilon
        self.gain = parameter(jnp.ones(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.gain[...]


class SwiGLU(nnx.Module):
    """out(value(x) ⊙ SiLU(gate(x)))."""

    def __init__(
        self, width: int, hidden: int, *, output_std: float, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.value = Dense(width, hidden, ("embed", "hidden"), dtype=dtype, rngs=rngs)
        self.gate = Dense(width, hidden, ("embed", "hidden"), dtype=dtype, rngs=rngs)
        self.out = Dense(hidden, width, ("hidden", "embed"), std=output_std, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.out(self.value(x) * jax.nn.silu(self.gate(x)))


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], heads, -1)


def merge_heads(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-2], -1)
