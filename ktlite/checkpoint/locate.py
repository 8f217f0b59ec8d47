"""From the name that the user gave to a folder on this machine."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ktlite.checkpoint.files import CONFIG, read_config, refuse_other_formats, unreadable
from ktlite.errors import CheckpointError

Vet = Callable[[dict[str, Any], Path], object]  # gets the config and its file, and may refuse the model


def locate(model: str, vet: Vet = lambda config, file: None, before_weights: Callable[[], None] = lambda: None) -> Path:
    """A folder as it is, or a Hugging Face repository, downloaded unless it is in the cache.

    `before_weights` is called if any are to be fetched, and may refuse that.
    """
    if folder := local_folder(model):
        return _vetted(vet, folder)

    from ktlite.checkpoint.hub import fetch  # slow to import, and folders do not need it

    return fetch(model, partial(_vetted, vet), before_weights)


def locate_headers(model: str, vet: Vet) -> AbstractContextManager[Path]:
    """Like `locate`, but weights that would have to be downloaded are left as holes in their files."""
    if folder := local_folder(model):
        return nullcontext(_vetted(vet, folder))

    from ktlite.checkpoint.hub import fetch_headers

    return fetch_headers(model, partial(_vetted, vet))


def local_folder(model: str) -> Path | None:
    """None for a Hugging Face id."""
    path = Path(model).expanduser()
    try:
        if path.is_dir():
            return path
        is_file = path.exists()
    except OSError as error:
        raise unreadable(path, error) from error
    if is_file:
        refuse_other_formats(path.parent, [path.name])
        raise CheckpointError(f"{path} is a file. Name the folder that holds {CONFIG} and the safetensors files.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise CheckpointError(f"There is no folder {path}, and it is not a Hugging Face id such as owner/name.")
    return None


def _vetted(vet: Vet, folder: Path) -> Path:
    vet(read_config(folder), folder / CONFIG)
    return folder
