"""Fingerprints of what a run's config only names: its texts, first weights and a user's code."""

import ast
import hashlib
import importlib.util
import pathlib
import sys
import sysconfig
import zlib
from types import ModuleType

from based_jax.checkpoints.restoring import saved_steps
from based_jax.checkpoints.run_folder import RunFolder
from based_jax.config.schema import Config
from based_jax.data.protocol import TrainingData
from based_jax.data.token_files import ArrayFile
from based_jax.mixers.base import mixer_for
from based_jax.sweeps.scripted import definitions_of, is_scripted
from based_jax.system import storage

Contents = dict[str, str | None]
"""None stands for what cannot be known here."""

_OURS = ("based_jax", "pallas_kernels")
_INSTALLED = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]


def of_text(data: TrainingData) -> Contents:
    held_out = {split: data.checksums.get(split, "") for split in ("validation", "test")}
    return {**data.fingerprints, **held_out}


def of_weights(source: str | None, step: int | None = None) -> str | None:
    if source is None:
        return ""
    run = RunFolder(source)
    if not run.path.is_dir():  # A hub id, or a folder that has since been deleted.
        return None
    if steps := saved_steps(run.checkpoints):  # Its notes hold a sum of each array.
        if step not in (None, *steps):
            return None
        notes = run.checkpoints / str(step or steps[-1]) / "notes" / "metadata"
        return f"{zlib.crc32(notes.read_bytes()):08x}"
    files = (path for path in storage.children(run.path) if path.suffix in (".safetensors", ".bin"))
    return ",".join(ArrayFile(path, "u1", path.stat().length).fingerprint() for path in files)


def of_code(config: Config) -> str | None:
    """Of the files that define the user's own mixers, and the user's files that those import."""
    mixers = [config.model.mixers[name] for name in config.model.layer_names]
    classes = [cls for mixer in mixers for cls in (mixer_for(mixer), type(mixer))]
    found: dict[str, ModuleType] = {}
    scripted = [cls for cls in classes if is_scripted(cls)]
    for cls in classes:
        if cls not in scripted and cls.__module__.partition(".")[0] not in _OURS:
            _gather(sys.modules[cls.__module__], found)
    try:
        definitions, modules = definitions_of(scripted)
        for module in filter(_is_users, modules):
            _gather(module, found)
        # Parsed and written out again, so that comments and layout do not count.
        sources = [ast.unparse(ast.parse(_source(found[name]))) for name in sorted(found)]
        sources += definitions
    except (OSError, SyntaxError):  # Code that was typed at a prompt may have no source.
        return None
    return hashlib.sha256("\0".join(sources).encode()).hexdigest()[:16] if sources else ""


def _is_users(module: ModuleType) -> bool:
    path = getattr(module, "__file__", None) or ""
    library = path.startswith(tuple(_INSTALLED)) or "site-packages" in path
    return path.endswith(".py") and not library and module.__name__.partition(".")[0] not in _OURS


def _source(module: ModuleType) -> bytes:
    return pathlib.Path(getattr(module, "__file__", None) or "").read_bytes()


def _gather(module: ModuleType, found: dict[str, ModuleType]) -> None:
    found[module.__name__] = module
    for name in _imported_by(module):
        other = sys.modules.get(name)
        path, package = getattr(other, "__file__", None) or "", name.partition(".")[0]
        sibling = package == module.__name__.partition(".")[0] and path.endswith(".py")
        if other and (sibling or _is_users(other)) and name not in found:
            _gather(other, found)


def _imported_by(module: ModuleType) -> list[str]:
    try:
        tree = ast.parse(_source(module))
    except (OSError, SyntaxError):
        return []
    names = []
    for node in tree.body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.__package__
            )
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names
