"""A run's id, which names its row and its folder, and which no new config key may change."""

import dataclasses
import hashlib
import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

from based_jax.config.loading import from_fields, to_fields
from based_jax.config.schema import Config
from based_jax.system.mesh import MeshConfig

# The keys of format version 1, by the class that declares them. Never add to this: any other key
# of ours counts only where it differs from its default.
_ALWAYS_COUNTED = {
    "Config": "model data optimizer train mesh task examples",
    "DataConfig": "train weights eval test tokenizer text_field classes label_field length "
    "isolate_documents seed",
    "ExamplesConfig": "train test test_count fresh",
    "MeshConfig": "data fsdp tensor sequence",
    "ModelConfig": "vocab_size width layers depth mixers mlp mlp_width norm final_norm "
    "norm_epsilon tied_head learned_positions dropout embedding_dropout output_std init_scale "
    "dtype",
    "OptimizerConfig": "learning_rate warmup_steps initial_rate final_fraction hold_steps beta1 "
    "beta2 epsilon weight_decay decay_all clip_norm",
    "TrainConfig": "steps batch_size microbatches remat seed init_from log_every eval_every "
    "eval_tokens stop_accuracy checkpoint_every keep_checkpoints max_failures peak_teraflops",
    "AttentionConfig": "heads kv_heads rotary_fraction rotary_base bias dropout implementation "
    "interpret",
    "GatedConvConfig": "expansion taps",
    "H3Config": "state_dim head_dim",
    "HyenaConfig": "filter_length filter_width taps",
    "LinearConfig": "heads feature_map feature_dim cosformer_length performer_features",
    "LogLinearConfig": "levels",
    "MambaConfig": "state_dim expansion taps step_rank plain_init",
    "ScalarDecayConfig": "heads key_dim taps",
    "SmallConvConfig": "taps",
    "SparseConfig": "block selected",
    "TaylorConfig": "heads feature_dim decay decay_exponent implementation interpret",
    "WindowConfig": "window",
    "Composition": "steps size branches order supervision",
    "Evaluation": "queries",
    "MQAR": "vocab_size length pairs power filler",
    "TableTask": "size",
    "TwoSum": "modulus queries",
}


def run_id(config: Config) -> str:
    """Equal for configs that differ at most in their mesh."""
    # Read back first, as a stored row is, so that 0 and 0.0 are one run.
    config = dataclasses.replace(from_fields(Config, to_fields(config)), mesh=MeshConfig())
    fields = _counted(config, to_fields(config))
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:12]


def counted_kind(kind: str) -> str:
    """A script's mixer counts under its name in format version 1, whatever the script is called."""
    return re.sub(r".*\.py:", "__main__:", kind)


def _counted(config: Any, fields: Any) -> Any:
    """`fields`, the plain form of `config`, without the later keys that keep their default."""
    if isinstance(config, Mapping):
        named = {name: f | {"kind": counted_kind(f["kind"])} for name, f in fields.items()}
        return {name: _counted(config[name], named[name]) for name in config}
    if not dataclasses.is_dataclass(config):
        return fields
    counted = dict(fields)
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if _is_later_key(type(config), field.name) and value == _default(field):
            del counted[field.name]
        else:
            counted[field.name] = _counted(value, fields[field.name])
    return counted


def _is_later_key(config_class: type, key: str) -> bool:
    owners = [base for base in config_class.__mro__ if key in inspect.get_annotations(base)]
    return all(
        owner.__module__.startswith("based_jax.")
        and key not in _ALWAYS_COUNTED.get(owner.__name__, "").split()
        for owner in owners
    )


def _default(field: dataclasses.Field) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()
