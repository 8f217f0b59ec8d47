"""From the name that the user gave to a folder on this machine."""

import logging
import re
from pathlib import Path

from ktlite.errors import CheckpointError

log = logging.getLogger(__name__)

_WANTED = ["*.json", "model*.safetensors", "*.jinja"]


def locate(model: str) -> Path:
    """A folder as it is, or a Hugging Face repository, downloaded unless it is in the cache."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file. Name the folder that holds config.json and the safetensors files.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise CheckpointError(f"There is no folder {path}, and it is not a Hugging Face id such as owner/name.")

    from huggingface_hub import snapshot_download  # slow to import, and folders do not need it

    log.info("Fetching %s from Hugging Face, unless it is cached", model)
    try:
        return Path(snapshot_download(model, allow_patterns=_WANTED))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise CheckpointError(
            f"There is no folder {path}, and Hugging Face did not deliver {model}: {reason} "
            "Check the name and the connection; a gated model needs `hf auth login`."
        ) from error
