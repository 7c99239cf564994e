"""The same table, however it was saved."""

import gzip

import pytest
from etils import epath

from based_jax.data import fasta, records

SAVES = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}
TABLES = [
    ("a.csv", 'prompt,answer\n"é, ""b""\nc",1\nd;e,2\n'),
    ("a.CSV", 'Prompt;ANSWER\n"é, ""b""\nc";1\n"d;e";2\n'),
    ("a.csv", 'My prompts, 2024\n,,\nanswer,id,prompt\n1,7,"é, ""b""\nc"\n,,\n2,8,d;e\n'),
    ("a.tsv", 'prompt\tanswer\n"é, ""b""\nc"\t1\nd;e\t2\n'),
    ("a.jsonl", '{"Prompt": "é, \\"b\\"\\nc", "answer": "1"}\n{"prompt": "d;e", "answer": "2"}\n'),
]
BEDS = [
    "a\t1\t3\tx y\n",
    "track name=x\n# A note\na 1  3\n",
    "Chrom;Start;End\na;1;3\n",
    '"a",1,3\n',
]


@pytest.fixture(params=SAVES)
def saved(request, tmp_path):
    def save(name, text):
        path = epath.Path(tmp_path, f"mes données {name}")
        path.write_bytes(SAVES[request.param](text))
        return path

    return save


@pytest.mark.parametrize("name, text", TABLES)
def test_records(name, text, saved):
    rows = records.read_fields(saved(name, text), [["prompt"], ["answer"]])
    assert [row[1:] for row in rows] == [('é, "b"\nc', "1"), ("d;e", "2")]


@pytest.mark.parametrize("bed", BEDS)
def test_a_genome_and_its_intervals(bed, saved):
    genome = saved("a.fa", ">b\nTT\n>a one\nAC\n\ngt\n")
    assert [(name, "".join(x)) for name, x in fasta.records(genome, int)] == [
        ("b", "TT"),
        ("a", "ACgt"),
    ]
    assert list(fasta.Regions(saved("a.bed", bed)).cut(genome, int)) == [["Cg"]]
