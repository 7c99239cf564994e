"""Runs `based` in this process."""

import contextlib
import io
import json

from based_jax.cli.main import main

# Two layers and short rows, because compiling is nearly all the cost.
SMALL = ["--config=tiny", "--set", "model.layers=conv,taylor", "model.width=32", "data.length=32"]


def based(*args):
    """The result of a command that must succeed."""
    out = io.StringIO()
    with contextlib.redirect_stdout(out):
        assert main([*map(str, args), "--json"]) == 0
    return json.loads(out.getvalue())


def mistake(*args):
    """The one line of a command that must be refused."""
    out, error = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(error):
        assert main(list(map(str, args))) == 2
    assert not out.getvalue()
    line = error.getvalue().splitlines()[-1]
    assert line.startswith("based")
    return line


def metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def write_text(folder):
    path = folder / "text.txt"
    path.write_text("the quick brown fox jumps over the lazy dog. " * 60)
    return path
