"""SuperGLUE's ReCoRD, as the harness poses it. Its own version needs `transformers` to score."""

from typing import Any

from based_jax.evaluation.answers import exact_match, token_f1

Document = dict[str, Any]


def _prompt(document: Document) -> str:
    story, *highlights = document["passage"].strip().split("\n@highlight\n")
    return f"{story}\n\n" + "".join(f"  - {line}.\n" for line in highlights)


def _filled(document: Document, field: str) -> list[str]:
    names = sorted(set(document[field]))
    return ["  - " + document["query"].replace("@placeholder", name) for name in names]


def _scores(document: Document, results: list[tuple[float, bool]]) -> dict[str, float]:
    best = max(range(len(results)), key=lambda index: results[index][0])
    name, answers = sorted(set(document["entities"]))[best], document["answers"]
    return {"f1": token_f1(name, answers), "em": exact_match(name, answers)}


def config() -> dict[str, Any]:
    return {
        "task": "record",
        "dataset_path": "aps/super_glue",
        "dataset_name": "record",
        "output_type": "multiple_choice",
        "training_split": "train",
        "validation_split": "validation",
        "doc_to_text": _prompt,
        "doc_to_target": lambda document: _filled(document, "answers")[0],
        "doc_to_choice": lambda document: _filled(document, "entities"),
        "process_results": _scores,
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True}
            for name in ("f1", "em")
        ],
    }
