"""Each mixer alone, projections included: a training pass, and a step of decoding."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from based_jax import Mixer, mixers
from based_jax.mixers.base import mixer_for
from based_jax.model.weights import weights_of
from benchmarks.throughput.kernels import DECODE_STEPS, rewound, threaded
from benchmarks.throughput.timing import Contender, compile_measured

HEAD_DIM, DECODE_BATCH = 64, 8


def configs(width: int, length: int) -> list[Any]:
    """Every mixer at its defaults, with heads 64 wide."""
    kinds = [getattr(mixers, name) for name in mixers.__all__ if name.endswith("Config")]
    kinds.remove(mixers.NoMixerConfig)
    fitted = {"heads": width // HEAD_DIM, "filter_length": length + DECODE_STEPS}
    return [
        kind(**{name: value for name, value in fitted.items() if hasattr(kind, name)})
        for kind in sorted(kinds, key=lambda kind: kind is not mixers.TaylorConfig)
    ]


def contenders(width: int, length: int, dtype: str) -> Iterator[Contender]:
    x = jax.random.normal(jax.random.key(0), (1, length, width))
    tokens = jax.random.normal(jax.random.key(1), (DECODE_STEPS, DECODE_BATCH, 1, width))
    for config in configs(width, length):
        build = functools.partial(mixer_for(config), width, config, dtype=dtype)
        mixer = build(rngs=nnx.Rngs(0))
        weights = weights_of(mixer)
        flops = mixer.mixing_flops(length)
        flops += 2 * sum(w.size for name, w in weights.items() if name.endswith("kernel"))
        row = {"operation": "mixer", "name": mixer.kind, "backend": "xla", "length": length}

        compiled, figures = compile_measured(jax.jit(jax.grad(_energy, (0, 1))), mixer, x)
        training = row | {"phase": "train", "batch": 1} | figures
        yield Contender(training, functools.partial(compiled, mixer, x), flops=3 * length * flops)

        # Every counter is set to `length`, which costs what a real prompt's state would.
        state = mixer.init_state(DECODE_BATCH, length + DECODE_STEPS)
        state = jax.tree.map(lambda a: a + length * (a.ndim == 1), state)
        size = sum(a.nbytes for a in jax.tree.leaves(mixer.init_state(1, length)))
        compiled, figures = compile_measured(
            jax.jit(_steps, donate_argnums=0), state, mixer, tokens
        )
        yield Contender(
            row | {"phase": "decode", "batch": DECODE_BATCH, "state_bytes": size} | figures,
            threaded(compiled, state, mixer, tokens),
            flops=DECODE_BATCH * flops,
            units=DECODE_STEPS,
        )


def _energy(mixer: Mixer, x: jax.Array) -> jax.Array:
    return (mixer(x)[0].astype("float32") ** 2).sum()


def _steps(state: Any, mixer: Mixer, tokens: jax.Array) -> tuple[Any, jax.Array]:
    final, y = jax.lax.scan(lambda state, x: mixer(x, state)[::-1], state, tokens)
    return rewound(final, state), y
