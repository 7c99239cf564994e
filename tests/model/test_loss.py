import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from based_jax.model import loss
from based_jax.system.mesh import MeshConfig, make_mesh
from tests.kernels.backends import assert_close
from tests.model.small import CONFIG, small_model

TOKENS = np.random.default_rng(0).integers(0, 40, (2, 11))


def test_the_sliced_loss_is_cross_entropy(monkeypatch):
    monkeypatch.setattr(loss, "MAX_LOGITS", 250)
    labels = np.where(TOKENS % 5 == 0, loss.IGNORED, TOKENS)
    features = np.float32(np.random.default_rng(0).standard_normal((2, 11, 16)))

    def plain(model, features):
        losses = optax.softmax_cross_entropy_with_integer_labels(model.logits(features), TOKENS)
        return jnp.sin(losses * (labels >= 0)).sum()

    def sliced(model, features):
        return jnp.sin(loss.token_losses(model, features, labels)).sum()

    got, want = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(small_model(), features) for f in (sliced, plain)
    )
    assert_close(got, want, 1e-5)


def scoring_problem(rows, length, **changes):
    model = small_model(dataclasses.replace(CONFIG, layers=("conv",), **changes))
    rng = np.random.default_rng(1)
    labels = rng.integers(0, 40, (rows, length), np.int32)
    features = rng.standard_normal((rows, length, 16), np.float32)
    return model, features, np.where(labels % 5 == 0, loss.IGNORED, labels)


def head_of(model):
    return (model.embedding if model.head is None else model.head)[...]


def thirds(model, features, labels):
    """A third of the summed loss, so that the cotangent matters, and its gradients."""
    value, (d_model, d_features) = jax.value_and_grad(
        lambda model, features: loss.summed_loss(model, features, labels) / 3, (0, 1)
    )(model, features)
    return value, head_of(d_model), d_features


def assert_is_cross_entropy(got, model, features, labels, tolerance=1e-5):
    with jax.enable_x64():

        def plain(table, x):
            losses = optax.softmax_cross_entropy_with_integer_labels(x @ table.T, labels % 40)
            return (losses * (labels >= 0)).sum() / 3

        inputs = np.float64(head_of(model)), np.float64(features)
        value, gradients = jax.device_get(jax.jit(jax.value_and_grad(plain, (0, 1)))(*inputs))
    for part, wanted in zip(got, (value, *gradients), strict=True):
        assert np.abs(part - wanted).max() <= tolerance * np.abs(wanted).max()


@pytest.mark.parametrize(
    "length, changes, tolerance",
    [(11, {}, 1e-5), (67, {"tied_head": False}, 1e-5), (67, {"dtype": "bfloat16"}, 2e-2)],
    ids=["one slice", "ragged slices", "bfloat16"],
)
def test_the_summed_loss_is_cross_entropy(length, changes, tolerance, monkeypatch):
    monkeypatch.setattr(loss, "MAX_LOGITS", 250)
    problem = scoring_problem(3, length, **changes)
    assert_is_cross_entropy(jax.jit(thirds)(*problem), *problem, tolerance)


def test_the_summed_loss_can_be_mapped(monkeypatch):
    monkeypatch.setattr(loss, "MAX_LOGITS", 250)
    model, features, labels = scoring_problem(2, 67)
    mapped = jax.jit(jax.vmap(thirds, (None, 0, 0)))(model, features[:, None], labels[:, None])
    assert_is_cross_entropy([x[1] for x in mapped], model, features[1:], labels[1:])


@pytest.mark.sharded
@pytest.mark.parametrize(
    "axes, length",
    [
        ({"data": 2, "fsdp": 4}, 200),
        ({"tensor": 8}, 201),
        ({"sequence": 8}, 200),
        ({"fsdp": 2, "sequence": 2, "tensor": 2}, 202),
    ],
    ids=str,
)
def test_on_a_mesh_the_summed_loss_has_no_collective_in_its_loop(axes, length, monkeypatch):
    monkeypatch.setattr(loss, "MAX_LOGITS", 250)
    problem = scoring_problem(8, length)
    with jax.set_mesh(make_mesh(MeshConfig(**axes))):
        compiled = jax.jit(thirds).lower(*problem).compile()
        got = jax.device_get(compiled(*problem))
    assert_is_cross_entropy(got, *problem)
    inner, _, outermost = compiled.as_text().partition("\nENTRY")
    assert " while(" in outermost and "channel_id" in outermost
    assert "channel_id" not in inner
