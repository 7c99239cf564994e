"""Other people's attention, as functions of q, k and v in [batch, time, heads, dim]."""

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.throughput.timing import Row


def authors_quadratic(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """The formula that the authors' code runs by default: 273 features, and every pair."""

    def features(x: jax.Array) -> jax.Array:
        x = x * x.shape[-1] ** -0.25
        outer = (x[..., :, None] * x[..., None, :]).reshape(*x.shape[:-1], -1) * 0.5**0.5
        return jnp.concatenate([jnp.ones_like(x[..., :1]), x, outer], axis=-1)

    q, k = features(q), features(k)
    numerator = jnp.einsum("bhij,bjhv->bihv", jnp.tril(jnp.einsum("bihf,bjhf->bhij", q, k)), v)
    return numerator / ((q * k.cumsum(axis=1)).sum(axis=-1, keepdims=True) + 1e-12)


def jax_softmax(q: jax.Array, k: jax.Array, v: jax.Array, *, window: int | None) -> jax.Array:
    reach = None if window is None else (window - 1, 0)
    on_gpu = jax.default_backend() == "gpu"
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=True, local_window_size=reach, implementation="cudnn" if on_gpu else None
    )


def jax_delta_rules() -> dict[tuple[str, str], Callable[..., jax.Array]]:
    """Those installed, by name and back end. They also take the log decay and the strength."""
    on_tpu, found = jax.default_backend() == "tpu", {}
    if importlib.util.find_spec("jla"):
        from jla.ops.chunked import gated_delta_rule

        found["jax-linear-attention", "xla"] = lambda *x: gated_delta_rule(*x, scale=1.0)[0]
    if importlib.util.find_spec("tokamax"):
        found["tokamax", "xla"] = _tokamax_delta_rule
    # Its plain path goes token by token, and keeps every state for the gradient.
    if on_tpu and importlib.util.find_spec("deltanet_tpu"):
        from deltanet_tpu import chunk_gdn

        found["deltanet-tpu", "tpu"] = functools.partial(chunk_gdn, scale=1.0)
    return found


def _tokamax_delta_rule(*inputs: jax.Array) -> jax.Array:
    from tokamax._src.ops.kda.api import kimi_delta_attention  # It has no public name yet.

    q, k, v, log_decay, strength = (jnp.moveaxis(x, 2, 0) for x in inputs)
    # Its chunked form takes only a gate for each channel, which it makes as -sigmoid(gate).
    gate = jnp.broadcast_to(jax.scipy.special.logit(-log_decay)[..., None], k.shape)
    options = {"use_gate_in_kernel": True, "lower_bound": -1.0, "a_log": jnp.zeros(len(q))}
    out, _ = kimi_delta_attention(
        q, k, v, gate, strength, scale=1.0, implementation="xla_chunked", **options
    )
    return jnp.moveaxis(out, 0, 2)


def torch_peers(operation: str) -> dict[str, Callable[..., Any]]:
    """Those that are installed and can run on JAX's device."""
    if importlib.util.find_spec("torch") is None or jax.default_backend() == "tpu":
        return {}
    import torch

    on_gpu = jax.default_backend() == "gpu"
    if on_gpu and not torch.cuda.is_available():
        return {}
    if operation == "full":
        return {"PyTorch fused softmax": _torch_softmax}
    if operation == "window" or not on_gpu or importlib.util.find_spec("fla") is None:
        return {}
    if operation == "delta rule":
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        return {"flash-linear-attention": lambda *x: chunk_gated_delta_rule(*x, scale=1.0)[0]}
    from fla.ops.based import fused_chunk_based, parallel_based

    return {
        "flash-linear-attention chunk": functools.partial(fused_chunk_based, use_norm=True),
        "flash-linear-attention parallel": functools.partial(parallel_based, use_norm=True),
    }


class TorchCall:
    """A PyTorch function on copies of JAX's arrays. Its first call counts as compiling."""

    def __init__(self, function: Callable[..., Any], arrays: list, gradient: bool) -> None:
        import torch

        self._torch, self._function, self._gradient = torch, function, gradient
        self._on_gpu = jax.default_backend() == "gpu"
        device = "cuda" if self._on_gpu else "cpu"
        *self._qkv, self._d_out = (
            torch.from_numpy(np.array(x, np.float32)).to(device, getattr(torch, x.dtype.name))
            for x in arrays
        )
        for x in self._qkv:
            x.requires_grad_(gradient)

    def launch(self) -> list[Any]:
        out = self._function(*self._qkv)
        if not self._gradient:
            return [out]
        return [out, *self._torch.autograd.grad(out, self._qkv, self._d_out)]

    def wait(self, result: Any) -> None:
        if self._on_gpu:
            self._torch.cuda.synchronize()

    def first_call(self) -> tuple[Callable[[Any], list[np.ndarray]], Row]:
        """A reader of the results, and the call's figures. PyTorch counts memory only on a GPU."""
        if self._on_gpu:
            self._torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        results = self.launch()
        self.wait(results)
        seconds = time.perf_counter() - start
        peak = self._torch.cuda.max_memory_allocated() if self._on_gpu else None

        def read(index: Any) -> list[np.ndarray]:
            return [x.detach()[index].float().cpu().numpy() for x in results]

        return read, {"compile_s": seconds, "peak_bytes": peak}


def _torch_softmax(q: Any, k: Any, v: Any) -> Any:
    from torch.nn.functional import scaled_dot_product_attention

    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
