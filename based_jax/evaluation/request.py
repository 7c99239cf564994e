"""What an evaluation is asked to measure."""

import dataclasses
import numbers
import os
from collections.abc import Mapping, Sequence

from based_jax.config.loading import as_paths
from based_jax.config.schema import Format, Markers
from based_jax.nn import checks
from based_jax.weights.loading import ComputeType
from pallas_kernels.errors import UserError

SLICE_KEYS = ("slice", "train_data", "slice_threshold")
DATA_KEYS = ("data", "max_tokens", "text_field", "format", "special_tokens", *SLICE_KEYS)
# Each of these does nothing without one of those that it maps to.
NEEDS = {"task_data": ["tasks"], "shots": ["tasks"], "limit": ["tasks", "recall"]}
NEEDS |= {"chat": ["tasks"]}
NEEDS |= {"prompt_field": ["recall", "data"], "answer_field": ["recall"]}
NEEDS |= dict.fromkeys(["needle_lengths", "needle_kinds", "needle_documents", "seed"], ["needle"])


@dataclasses.dataclass
class Request:
    """What to measure. Each field is the flag of `based eval` with that name."""

    data: Sequence[str] = ()
    train_data: Sequence[str] = ()
    task_data: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tasks: Sequence[str] = ()
    shots: Sequence[int] = ()
    chat: bool = False
    format: Format | None = None
    special_tokens: Markers | None = None
    slice: bool = False
    recall: str | None = None
    text_field: str | None = None
    prompt_field: str | None = None
    answer_field: str | None = None
    output: str | None = None
    dtype: ComputeType | None = None
    length: int | None = None
    batch_size: int = 8
    max_tokens: int | None = None
    limit: int | None = None
    slice_threshold: int | None = None
    needle: bool = False
    needle_lengths: Sequence[int] = ()
    needle_kinds: Sequence[str] = ()
    needle_documents: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        self.data, self.train_data = as_paths(self.data), as_paths(self.train_data)
        self.tasks = self.tasks.split(",") if isinstance(self.tasks, str) else self.tasks
        self.shots = [self.shots] if isinstance(self.shots, int) else self.shots
        self.output = self.output and os.fspath(self.output)
        for key in (
            "length",
            "batch_size",
            "max_tokens",
            "limit",
            "slice_threshold",
            "needle_documents",
            "seed",
        ):
            if not isinstance(value := getattr(self, key), numbers.Integral | None):
                raise UserError(f"{key} must be a whole number, not {value!r}")
        checks.at_least(1, self, "length", "batch_size", "max_tokens", "limit", "needle_documents")
        checks.at_least(0, self, "slice_threshold", "seed")
        if not all(isinstance(n, numbers.Integral) and n > 0 for n in self.needle_lengths):
            raise UserError(f"needle_lengths looks like 512,2048, not {self.needle_lengths}")
        if unknown := set(self.needle_kinds) - {"single", "multi", "values", "variables"}:
            raise UserError(
                f"needle_kinds are single, multi, values and variables, not {min(unknown)!r}"
            )
        checks.literals(self)

    def given(self, *keys: str) -> str | None:
        """The first of these that is set."""
        return next((k for k in keys if getattr(self, k) or type(getattr(self, k)) is int), None)
