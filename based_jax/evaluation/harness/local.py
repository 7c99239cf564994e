"""A task's data from JSONL files, as the hub has it or as its makers ship it."""

from collections.abc import Callable
from typing import Any

from etils import epath

from based_jax.data.records import json_records
from pallas_kernels.errors import UserError

Document = dict[str, Any]
_CLASSES = {"entailment": 0, "contradiction": 1, "not_entailment": 1, "neutral": 2}


def read_splits(task: str, path: epath.Path) -> tuple[list[Document], list[Document] | None]:
    """The documents to score and to draw shots from: a file, or a folder with one of each."""
    if not path.is_dir():
        return _documents(task, path), None
    # SuperGLUE's test files have no labels, so they come last.
    scored = [
        file for stem in ("val", "dev", "test") for file in sorted(path.glob(f"{stem}*.jsonl*"))
    ]
    if not scored:
        raise UserError(f"{path} has no val*.jsonl, dev*.jsonl or test*.jsonl for {task}; add one")
    shots = sorted(path.glob("train*.jsonl*"))
    return _documents(task, scored[0]), _documents(task, shots[0]) if shots else None


def folder_of(task: str, parent: epath.Path) -> epath.Path:
    """A task's folder or file in its group's, such as `BoolQ` or `piqa_validation.jsonl`."""
    name = task.removeprefix("sglue_")
    for child in sorted(parent.iterdir()) if parent.is_dir() else ():
        if child.name.lower() == name or child.name.lower().startswith((f"{name}_", f"{name}.")):
            return child
    raise UserError(f"{parent} has no folder or file named for {name}; add one")


def _documents(task: str, path: epath.Path) -> list[Document]:
    if not path.exists():
        raise UserError(f"no file {path} for {task}; check the path")
    documents: list[Document] = []
    for number, record in json_records(path):
        try:
            documents += _RESHAPE.get(task, lambda record: [record])(record)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path}, line {number}: not a {task} record, for want of {error}"
            ) from None
        for key in sorted(documents[0].keys() - documents[-1].keys()) if documents else ():
            raise UserError(f"{path}, line {number}: no {key!r}, which the first record has")
    if not documents:
        raise UserError(f"{path} holds no records; give data that does")
    return documents


def _labelled(record: Document) -> list[Document]:
    label = record["label"]
    return [
        record
        | record.get("target", {})
        | {"label": _CLASSES[label] if label in _CLASSES else int(label)}
    ]


def _lambada(record: Document) -> list[Document]:
    return [
        record if "text" in record else {"text": f"{record['context']} {record['continuation']}"}
    ]


def _hellaswag(record: Document) -> list[Document]:
    return [record if "endings" in record else record | {"label": record["gold"]}]


def _multirc(record: Document) -> list[Document]:
    if "paragraph" in record:
        return [record]
    return [
        {"paragraph": record["passage"]["text"], "question": question["question"]}
        | {"answer": answer["text"], "label": answer["label"]}
        for question in record["passage"]["questions"]
        for answer in question["answers"]
    ]


def _record(record: Document) -> list[Document]:
    if "qas" not in record:
        return [record]
    text = record["passage"]["text"]
    entities = [text[span["start"] : span["end"] + 1] for span in record["passage"]["entities"]]
    return [
        {"passage": text, "query": entry["query"], "entities": entities}
        | {"answers": [answer["text"] for answer in entry["answers"]]}
        for entry in record["qas"]
    ]


_RESHAPE: dict[str, Callable[[Document], list[Document]]] = {
    **dict.fromkeys(["boolq", "cb", "copa", "sglue_rte", "wic", "wsc"], _labelled),
    "lambada_openai": _lambada,
    "hellaswag": _hellaswag,
    "multirc": _multirc,
    "record": _record,
}
