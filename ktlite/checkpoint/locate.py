"""From the name that the user gave to a folder on this machine."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ktlite.checkpoint.files import CONFIG, read_config, refuse_other_formats, unreadable
from ktlite.errors import CheckpointError


def locate(model: str, vet: Callable[[dict[str, Any], Path], object] = lambda config, file: None) -> Path:
    """A folder as it is, or a Hugging Face repository, downloaded unless it is in the cache.

    `vet` gets the config and its file, and may refuse the model before any weight is fetched.
    """

    def check(folder: Path) -> Path:
        vet(read_config(folder), folder / CONFIG)
        return folder

    path = Path(model).expanduser()
    try:
        if path.is_dir():
            return check(path)
        is_file = path.exists()
    except OSError as error:
        raise unreadable(path, error) from error
    if is_file:
        refuse_other_formats(path.parent, [path.name])
        raise CheckpointError(f"{path} is a file. Name the folder that holds {CONFIG} and the safetensors files.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise CheckpointError(f"There is no folder {path}, and it is not a Hugging Face id such as owner/name.")

    from ktlite.checkpoint.hub import fetch  # slow to import, and folders do not need it

    return fetch(model, check)
