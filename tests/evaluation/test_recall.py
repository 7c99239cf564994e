import json

import pytest
from etils import epath

import based_jax
from based_jax.evaluation.answers import contains, token_f1
from based_jax.evaluation.recall import read_questions
from tests.cli.commands import based, mistake


def test_the_metrics():
    assert contains("It is PARIS.", ["Rome", "paris"]) == 1 and contains("Par is", ["Paris"]) == 0
    assert token_f1("The Denver Broncos, of course!", ["denver broncos", "x"]) == 2 * 2 / 6
    assert token_f1("", ["Paris"]) == 0


def test_predictions_are_greedy_cut_and_saved(model, checkpoint, tmp_path):
    prompts = ["short", "a prompt that is longer than sixteen tokens"]
    ids = based_jax.generate(
        model, [list(p.encode())[-16:] for p in prompts], max_new_tokens=48, stop_tokens=[256]
    )
    want = [bytes(row).decode(errors="replace").split("\n")[0] for row in ids]
    rows = zip(prompts, (want[0].strip(), "never said"), strict=True)
    path = tmp_path / "questions.jsonl"
    path.write_text("".join(json.dumps({"Text": p, "value": a}) + "\n" for p, a in rows))
    result = based("eval", checkpoint, f"--recall={path}", f"--output={tmp_path}")
    assert (result["contains"], result["examples"], result["truncated"]) == (0.5, 2, 1)
    saved = map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines())
    assert [row["prediction"] for row in saved] == want


def test_a_squad_file(tmp_path):
    entry = {"id": "q1", "question": "Who? ", "answers": [{"text": "Ada"}, {"text": "Lovelace"}]}
    path = epath.Path(tmp_path / "squad.json")
    path.write_text(
        json.dumps({"data": [{"paragraphs": [{"context": "Ada.", "qas": [entry]}]}]}, indent=1)
    )
    assert read_questions(path)[0][1:] == ("Ada.\nQuestion: Who?\nAnswer:", ["Ada", "Lovelace"])


@pytest.mark.parametrize(
    "name, content, said",
    [
        ("a.jsonl", '{"prompt": "a", "answer": "b"}\n{"prompt": "a"}', "line 2: no answer or"),
        ("a.jsonl", '{"prompt": "a", "answer": " "}', "line 1: the answer is empty"),
        ("a.jsonl", '{"prompt": null, "answer": "b"}', "line 1: the prompt is empty"),
        ("a.csv", "prompt,answer\na,b\n\nc,d,e\n", "line 4: 3 cells under 2 headings"),
        ("a.csv", 'prompt,answer\n"a,b\nc,d\n', "line 2: unexpected end of data"),
        ("a.csv", "question,reply\na,b\n", "no header with prompt"),
        ("a.csv", "Prompt,PROMPT,answer\na,b,c\n", "more than one field"),
        ("a.csv", "prompt,answer\na,['b']\n", "a list written as text"),
        ("a.json", '{"data": [{"paragraphs": [{}]}]}', "lacks 'qas'"),
    ],
)
def test_mistakes(name, content, said, checkpoint, tmp_path):
    (tmp_path / name).write_text(content)
    assert said in mistake("eval", checkpoint, f"--recall={tmp_path / name}")


def test_answers_as_the_hub_has_them(tmp_path):
    (path := epath.Path(tmp_path, "a.jsonl")).write_text(
        '{"text": "a", "answers": {"text": ["b"]}}'
    )
    assert read_questions(path)[0].answers == ["b"]


@pytest.mark.parametrize(
    "flags, said",
    [
        ([], "no held-out data of its own"),
        (["--limit=2"], "--limit does nothing without --tasks or --recall"),
        (["--shots=1"], "--shots does nothing without --tasks"),
        (["--data=missing", f"--output={__file__}"], "a file is in the way"),
    ],
)
def test_work_that_would_be_wrong_or_lost_is_refused_first(flags, said, checkpoint):
    assert said in mistake("eval", checkpoint, *flags)
