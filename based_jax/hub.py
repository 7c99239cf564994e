"""Files from the Hugging Face Hub."""

import re

from etils import epath

from pallas_kernels.errors import UserError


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
        raise UserError(
            f"{hub_id} is not a folder, and the Hugging Face Hub did not give its {name} "
            f"({type(error).__name__}); check the name and the network"
        ) from None
    return epath.Path(path)
