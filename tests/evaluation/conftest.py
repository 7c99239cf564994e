import pytest
from flax import nnx

from based_jax import LanguageModel, ModelConfig, mixers
from based_jax.checkpoints.export import export
from based_jax.config.schema import DataConfig
from based_jax.data.tokenizers import ByteTokenizer
from based_jax.system.mesh import MeshConfig, make_mesh


@pytest.fixture(scope="session")
def model():
    settings = {"taylor": mixers.TaylorConfig(1, 4), "attention": mixers.AttentionConfig(2)}
    config = ModelConfig(257, 16, ("taylor", "attention"), mixers=settings, init_scale=20)
    return LanguageModel(config, rngs=nnx.Rngs(0))


@pytest.fixture(scope="session")
def mesh():
    return make_mesh(MeshConfig())


@pytest.fixture(scope="session")
def checkpoint(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    export(model, ByteTokenizer(), DataConfig(length=64), folder)
    return f"--checkpoint={folder}"
