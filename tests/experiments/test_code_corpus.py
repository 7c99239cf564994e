import json
import zipfile

from experiments import code_corpus, program


def source(*numbers):
    return "".join(f"    a_long_enough_name = {n}\n" for n in numbers)


def test_a_near_copy_goes_and_boilerplate_makes_no_copy():
    licence = source(*range(1000, 1030))
    files = {f"{n}.py": licence + source(2000 + n) for n in range(60)}
    files |= {"whole.py": source(*range(10)), "copy.py": source(0, 1, 2, 90).replace(" a", "a")}
    files |= {"half.py": source(0, 1, 91, 92), "only licence.py": licence, "empty.py": ""}
    assert files.keys() - set(code_corpus.distinct(files)) == {
        "copy.py",
        "only licence.py",
        "empty.py",
    }


def test_each_file_is_whole_in_one_split(tmp_path, capsys):
    def run(*args):
        flags = [f"--package={package}", f"--workdir={tmp_path}", *args]
        return program.main("code_corpus", "", code_corpus.run, code_corpus.define_flags, flags)

    files = {f"a/{n}.py": source(n) + "é" for n in range(40)}
    with zipfile.ZipFile(package := tmp_path / "a.whl", "w") as archive:
        for name, text in (files | {"README": source(99)}).items():
            archive.writestr(name, text.encode("utf-8-sig"))
        archive.writestr("__MACOSX/a/._0.py", source(98))
    assert run() == 0
    splits = [
        (tmp_path / f"{n}.jsonl").read_text().splitlines() for n in ("train", "valid", "test")
    ]
    assert list(map(len, splits)) == [36, 2, 2]
    assert {r["name"]: r["text"] for lines in splits for r in map(json.loads, lines)} == files

    assert run("--suffix=.java") == 2 and "0 distinct .java files" in capsys.readouterr().err
    package.write_text("text")
    assert run() == 2 and "neither a wheel" in capsys.readouterr().err
