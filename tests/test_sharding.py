import pytest
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from based_jax.nn.axes import UnusedAxisWarning, partition
from based_jax.system.mesh import AXES

MESH = AbstractMesh((2, 32, 1, 4), AXES, (AxisType.Auto,) * 4)


@pytest.mark.parametrize(
    "size, axis, kept, message",
    [
        (1680, "embed", None, "fsdp=32 .* 1680"),
        (1, "heads", None, "tensor=4 .* 1 "),
        (32, "batch", "data", "fsdp=32 .* 32 .* 64"),
    ],
)
def test_an_axis_that_does_not_divide_is_named(size, axis, kept, message):
    with pytest.warns(UnusedAxisWarning, match=message):
        assert partition((size,), (axis,), MESH) == PartitionSpec(kept)


@pytest.mark.filterwarnings("error")
def test_dividing_axes_and_a_single_prompt_are_not_warned_of():
    spec = partition((1, 1792, 8), ("batch", "embed", "heads"), MESH)
    assert spec == PartitionSpec(None, "fsdp", "tensor")
