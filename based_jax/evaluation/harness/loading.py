"""The harness's tasks by name, with their data from the hub or from files."""

import functools
import json
import pathlib
import zlib
from typing import Any

import datasets
import lm_eval.tasks
from etils import epath
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

from based_jax.evaluation.harness import local, record
from based_jax.evaluation.recall import NEW_TOKENS
from pallas_kernels.errors import UserError

# The paper's tasks. Indexing all the harness's thousands takes twenty seconds.
_FOLDERS = "arc fda hellaswag lambada piqa squad_completion super_glue swde winogrande".split()  # noqa: SIM905


def load_tasks(name: str, data: epath.Path | None, shots: int | None) -> dict[str, Any]:
    """The task of this name or YAML file, or those of a group or tag of the harness's."""
    manager = _manager(everything=False)
    if name not in manager.task_index and not name.endswith(".yaml"):
        manager = _manager(everything=True)
    if name not in manager.task_index and not pathlib.Path(name).is_file():
        raise UserError(f"no task {name}; `lm-eval ls tasks` lists them")
    try:
        if data is None:
            tasks = manager.load(record.config() if name == "record" else name)["tasks"]
        else:
            tasks = {name: _with_local_data(name, manager, data, shots)}
    except UserError:
        raise
    except Exception as error:  # The hub, `datasets` and the templates share no base class.
        mend = "check its fields" if data else f"give its data with --task_data={name}=FILE"
        raise UserError(
            f"cannot load {name} ({type(error).__name__}: {str(error)[:200]}); {mend}"
        ) from None
    for task in tasks.values():
        task.set_config(
            "num_fewshot", (task.get_config("num_fewshot") or 0) if shots is None else shots
        )
        _seed_shots_by_document(task)
        if task.task_name == "squad_completion":  # The harness's own defaults hide the paper's.
            task.set_config("generation_kwargs", {"until": ["\n"], "max_gen_toks": NEW_TOKENS})
    return tasks


@functools.cache
def _manager(everything: bool) -> Any:
    root = pathlib.Path(lm_eval.tasks.__file__).parent
    folders = [root] if everything else [root / name for name in _FOLDERS]
    return lm_eval.tasks.TaskManager(include_path=folders, include_defaults=False)


def _with_local_data(name: str, manager: Any, path: epath.Path, shots: int | None) -> Any:
    if name in (*manager.all_groups, *manager.all_tags):
        raise UserError(f"{name} is several tasks; give --task_data for each by its own name")
    source = manager.task_index[name].yaml_path if name in manager.task_index else name
    config = record.config() if name == "record" else load_yaml(source)
    scored, examples = local.read_splits(name, path, config.get("test_split") == "test")
    if examples is None and (config.get("num_fewshot") if shots is None else shots):
        raise UserError(f"shots for {name} come from train.jsonl; give a folder that has one")
    if name == "hellaswag" and "endings" not in scored[0]:  # Already processed.
        del config["process_docs"]
    splits = {config.get(f"{role}_split"): examples or scored for role in ("training", "fewshot")}
    splits[config.get("test_split") or config.get("validation_split") or "validation"] = scored
    splits.setdefault(config.get("validation_split"), examples or scored)

    class Local(config.pop("class", ConfigurableTask)):  # type: ignore[misc]
        def download(self, *args: Any, **kwargs: Any) -> None:
            self.dataset = {
                split: datasets.Dataset.from_list(rows) for split, rows in splits.items()
            }

    config.pop("tag", None)
    task = Local(config=config)
    task.config.task = config["task"]
    return task


def _seed_shots_by_document(task: Any) -> None:
    """The harness draws shots from one stream, so a document's would depend on those before it."""
    draw = task.fewshot_context

    def fewshot_context(doc: dict, *args: Any, **kwargs: Any) -> Any:
        task.set_fewshot_seed(zlib.crc32(json.dumps(doc, sort_keys=True, default=str).encode()))
        return draw(doc, *args, **kwargs)

    task.fewshot_context = fewshot_context
