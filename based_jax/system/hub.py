"""Files from the Hugging Face Hub."""

import re

from etils import epath

from pallas_kernels.errors import UserError


class Unreachable(UserError):
    """The hub did not answer and the cache lacks the file, so it may or may not exist."""


def is_hub_id(source: str) -> bool:
    """Whether `source` reads as `owner/name[@revision]`, and not as a path on this machine."""
    match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(@[\w./-]+)?", source)
    return match is not None and not epath.Path(match[1]).exists()


def download(hub_id: str, name: str) -> epath.Path | None:
    """A cached copy of one file, or None if the repository has no such file."""
    import huggingface_hub
    from huggingface_hub import errors

    repository, _, revision = hub_id.partition("@")
    try:
        path = huggingface_hub.hf_hub_download(repository, name, revision=revision or None)
    except (errors.EntryNotFoundError, errors.HFValidationError, OSError) as error:
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not offline:
            return None
        if offline:
            # For a file that the hub has said is absent, this gives a marker that is not a path.
            if huggingface_hub.try_to_load_from_cache(repository, name, revision=revision or None):
                return None
            raise Unreachable(
                f"there is no such folder as {hub_id}; check the path. If it is a hub id, its "
                f"{name} is not cached, and the Hugging Face Hub cannot be reached"
            ) from None
        if isinstance(error, errors.GatedRepoError):
            raise UserError(
                f"{repository} is gated; ask for access on its page of the Hugging Face Hub, "
                "then log in with `hf auth login` or set HF_TOKEN"
            ) from None
        raise UserError(
            f"there is no such folder as {hub_id}, and the Hugging Face Hub did not give its "
            f"{name} ({type(error).__name__}); check the name, and log in if it is private"
        ) from None
    return epath.Path(path)


def download_optional(hub_id: str, name: str) -> epath.Path | None:
    """`download`, for a tokenizer's files. Without them its special tokens would be guessed."""
    try:
        return download(hub_id, name)
    except Unreachable:
        if name.endswith(".jinja"):  # Most models have none, and chat says so itself.
            return None
        raise
