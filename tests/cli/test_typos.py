"""A mistyped name is answered with the nearest right one."""

import pytest

from tests.cli.commands import mistake

TRAIN = "train --config=tiny --workdir=out"


@pytest.mark.parametrize(
    ("command", "meant"),
    [
        ("genrate", "generate?"),
        (f"{TRAIN} --eval-data=a", "eval_data"),
        (f"{TRAIN} --set train.step=1", "train.steps?"),
        (f"{TRAIN} --data=corpus/trian.txt", "corpus/train.txt?"),
        (f"{TRAIN} --data=corpsu/train.txt", "corpus?"),
        (f"{TRAIN} --set data.tokenizer=corpus/train.txy", "corpus/train.txt?"),
        ("describe --config=based_360", "the preset based_360m?"),
        ("describe --config=mine.yml", "mine.yaml?"),
        ("eval --checkpoint=runs/frist", "runs/first?"),
        ("plot runs/frist", "runs/first?"),
        ("verify runs/frist", "runs/first?"),
        ("verify runs/first", "check the path"),
        ("verify runs/unlike", "check the path"),
    ],
)
def test_the_nearest_name_is_offered(command, meant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "corpus/train.txt", "runs/first/notes.txt", "mine.yaml":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("some text")
    assert meant in mistake(*command.split())


@pytest.mark.parametrize(
    ("command", "fix"),
    [
        ("train", "give --config and --workdir"),
        (f"{TRAIN} --set mesh.fsdp=2 mesh.tensor=3", "JAX_NUM_CPU_DEVICES=6"),
        (f"{TRAIN} --set model.block=nowhere:Mine", "PYTHONPATH=."),
    ],
)
def test_what_was_left_out_is_named(command, fix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert fix in mistake(*command.split())
