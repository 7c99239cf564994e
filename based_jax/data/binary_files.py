"""What to do with a kind of file that people keep data in, and that we do not read."""

import re

from etils import epath

from pallas_kernels.errors import UserError

HEAD_BYTES = 512
_RECOMPRESS = "decompress it, or compress it with gzip or zstd"
_KINDS = (
    (rb"\xfd7zXZ\0", "compressed with xz", _RECOMPRESS),
    (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", "compressed with bzip2", _RECOMPRESS),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _RECOMPRESS),
    (rb"PK\x03\x04.{26}\[Content_Types\]", "an Office file", "save it as CSV or as plain text"),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", "unpack it, and give the files inside"),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", "unpack it, and give the files inside"),
    (rb".{257}ustar", "a tar archive", "unpack it, and give the files inside"),
    (
        rb"\x93NUMPY",
        "a NumPy array",
        "write its ids with numpy.load(FILE).astype('<u4').tofile('ids.bin'), "
        "and give that with --format=uint32",
    ),
    (
        rb"ARROW1|FEA1|\xff{4}..\0\0.\0\0\0",
        "an Arrow file",
        "save it as Parquet, as with `Dataset.to_parquet`, or as JSONL",
    ),
    (rb"PAR1", "a Parquet file", "give --format=parquet, and do not compress the file"),
    (rb"SQLite format 3\0", "an SQLite database", "export its table as CSV or JSONL"),
    (rb"%PDF-", "a PDF", "extract its text, or leave it out"),
)


def refuse_known_kind(path: epath.Path, head: bytes) -> None:
    for signature, kind, mend in _KINDS:
        if re.match(signature, head, re.DOTALL):
            raise UserError(f"{path} is {kind}; {mend}")
