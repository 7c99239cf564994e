"""A MkDocs hook that puts each file which the manual links to, outside `docs/`, on the site."""

import pathlib
import posixpath
import re
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = pathlib.Path(__file__).parents[2]
OUTWARD = re.compile(r"\]\(\.\./([^)#]+)[^)]*\)")
LANGUAGES = {".py": "python", ".md": "markdown", ".sbatch": "sh", "": "sh"}


def on_files(files: Files, config: Any) -> Files:
    pages = [file for file in files.documentation_pages() if _at_top(file)]
    for name in {name for page in pages for name in OUTWARD.findall(page.content_string)}:
        text = (ROOT / name).read_text()
        if not name.endswith(".ipynb"):
            text = f"# `{name}`\n\n````{LANGUAGES.get(posixpath.splitext(name)[1], '')}\n{text}````"
        hidden = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, _place(name), content=text, inclusion=hidden))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return OUTWARD.sub(lambda m: f"]({_place(m[1])})", markdown) if _at_top(page.file) else markdown


def _at_top(file: File) -> bool:
    return "/" not in file.src_uri


def _place(name: str) -> str:
    return f"source/{name}" if name.endswith(".ipynb") else f"source/{name}.md"
