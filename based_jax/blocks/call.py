"""One call of one block."""

import itertools
from typing import Any

import jax

from based_jax.mixers.base import Mixer, mixers_in
from based_jax.mixers.recurrent import run_mixer
from based_jax.nn.layers import dropout, scaled
from pallas_kernels.errors import UserError

# Each use of the layer's random key has a number. The residual branches take all the others.
_MIXER_SITE, _OWN_SITE = 2, 2**31


class Call:
    """What `Block.forward` is given besides its input, and hands on to its MLP.

    Attributes:
        documents: where texts begin and padding lies, as in `RecurrentMixer.mix`.
        memory: what `empty_memory` gave, or the last call left. Set it to keep another.
        shared: arrays that earlier layers left in this call, by name. Add to it for later ones.
    """

    def __init__(
        self,
        block: Any,
        segment_ids: Any = None,
        key: jax.Array | None = None,
        mixer_states: dict[str, Any] | None = None,
    ) -> None:
        self.documents: jax.Array | None = None
        self.memory: Any = None
        self.shared: dict[str, Any] = {}
        self.mixer_states = mixer_states
        self.mixed: dict[str, tuple[jax.Array, jax.Array]] = {}
        self._block = block
        self._segment_ids = segment_ids
        self._key = key
        self._sites = (site for site in itertools.count() if site != _MIXER_SITE)

    @property
    def key(self) -> jax.Array | None:
        """A random key of this layer's own in training, and otherwise None."""
        return None if self._key is None else jax.random.fold_in(self._key, _OWN_SITE)

    def mix(self, mixer: Mixer, x: jax.Array) -> jax.Array:
        """Runs one of the block's mixers, and carries its state."""
        name = next((name for name, own in mixers_in(self._block) if own is mixer), None)
        if name is None or name in self.mixed:
            raise UserError(
                "a mixer has one state, so `call.mix` runs each once, and only those that the "
                "block made in `make_layers`"
            )
        state = None if self.mixer_states is None else self.mixer_states[name]
        y, state = run_mixer(mixer, x, state, self._segment_ids, self._key_for(mixer))
        if self.mixer_states is not None:
            self.mixer_states[name] = state
        self.mixed[name] = x, y
        return y

    def add(self, h: jax.Array, branch: jax.Array) -> jax.Array:
        """h + branch, with the model's `dropout` and `residual_scale` on the branch."""
        dropped = dropout(branch, self._block.residual_dropout, self._key, next(self._sites))
        return h + scaled(dropped, self._block.residual_scale)

    def _key_for(self, mixer: Mixer) -> jax.Array | None:
        if self._key is None or not mixer.takes_key:
            return None
        key = jax.random.fold_in(self._key, _MIXER_SITE)
        return jax.random.fold_in(key, len(self.mixed)) if self.mixed else key
