import pytest

from based_jax import load_config, mixers
from based_jax.config.loading import from_fields, to_fields, with_paths
from based_jax.config.schema import Config
from pallas_kernels.errors import UserError


def test_overrides_are_read_as_people_type_them():
    config = load_config(
        "tiny",
        [
            "optimizer.learning_rate=1e-3",
            "train.steps=1_000",
            "train.eval_tokens=1e5",
            "optimizer.clip_norm=null",
            "model.layers=conv,wide",
            "model.mixers.wide={kind: window, heads: 2}",
            "model.mixers.wide.window=256",
        ],
    )
    assert (config.optimizer.learning_rate, config.optimizer.clip_norm) == (1e-3, None)
    assert (config.train.steps, config.train.eval_tokens) == (1000, 100_000)
    assert config.model.layers == ("conv", "wide")
    assert config.model.mixers["wide"] == mixers.WindowConfig(heads=2, window=256)
    assert from_fields(Config, to_fields(config)) == config


@pytest.mark.parametrize(
    "override, message",
    [
        ("train.stpes=1", "did you mean train.steps"),
        ("model.mixers.taylor.head=1", "did you mean model.mixers.taylor.heads"),
        ("model.layers=conv,tailor", "unknown mixer 'tailor'"),
        ("train.steps=0", "in train: steps must be"),
        ("train.steps=1.5", "train.steps cannot be 1.5"),
        ("train.steps=true", "not a switch"),
        ("train.steps.x=1", "is a value"),
        ("optimizer.learning_rate=.nan", "must be finite"),
        ("model.dtype=half", "model.dtype cannot be 'half'"),
        ("train=", "looks like train.steps=100"),
        ("train", "looks like train.steps=100"),
        ("model={}", "lacks model.vocab_size"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", [override])


@pytest.mark.parametrize(
    "text, message",
    [
        ("model: {}\nmodel: {}", "line 2: found duplicate key .model"),
        ("model: [", "line 1"),
        ("", "must hold sections"),
        ("model: !!python/object:os.system {}", "could not determine a constructor"),
        ("[" * 1000, "16 levels"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            "limit",
        ),
    ],
    ids=["repeated", "unclosed", "empty", "code", "deep", "aliases"],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "config.yaml")


def test_a_mixer_cannot_take_anothers_config():
    with pytest.raises(UserError, match="TaylorConfig is TaylorAttention's"):

        class Mine(mixers.TaylorAttention, config=mixers.TaylorConfig):
            pass


def test_new_paths_keep_the_configs_format():
    config = load_config("tiny", ["data.format=uint16"])
    assert with_paths(config, train="a").data.format == "uint16"
    assert with_paths(config, "text", train="a").data.format == "text"


def test_an_override_reaches_a_lists_last_item_and_no_further():
    layers = "model.layers=[conv, taylor]"
    assert load_config("tiny", [layers, "model.layers.1=window"]).model.layers == ("conv", "window")
    with pytest.raises(UserError, match="items are 0 to 1"):
        load_config("tiny", [layers, "model.layers.2=window"])
