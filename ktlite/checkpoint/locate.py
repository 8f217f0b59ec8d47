"""From the name that the user gave to a path on this machine."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ktlite.checkpoint import open_checkpoint
from ktlite.checkpoint.files import unreadable
from ktlite.errors import CheckpointError

Vet = Callable[[dict[str, Any], Path], object]  # gets the config and its file, and may refuse the model


def locate(model: str, vet: Vet = lambda config, file: None, before_weights: Callable[[], None] = lambda: None) -> Path:
    """A local path as it is, or a Hugging Face repository, downloaded unless it is in the cache.

    `before_weights` is called if any are to be fetched, and may refuse that.
    """
    if path := local_folder(model):
        return _vetted(vet, path)

    from ktlite.checkpoint.hub import fetch  # slow to import, and local paths do not need it

    return fetch(model, partial(_vetted, vet), before_weights)


def locate_headers(model: str, vet: Vet) -> AbstractContextManager[Path]:
    """Like `locate`, but weights that would have to be downloaded are left as holes in their files."""
    if path := local_folder(model):
        return nullcontext(_vetted(vet, path))

    from ktlite.checkpoint.hub import fetch_headers

    return fetch_headers(model, partial(_vetted, vet))


def local_folder(model: str) -> Path | None:
    """None for a Hugging Face id."""
    path = Path(model).expanduser()
    try:
        if path.exists():
            return path
    except OSError as error:
        raise unreadable(path, error) from error
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise CheckpointError(f"There is no folder {path}, and it is not a Hugging Face id such as owner/name.")
    return None


def _vetted(vet: Vet, path: Path) -> Path:
    checkpoint = open_checkpoint(path)
    vet(checkpoint.config, checkpoint.config_origin)
    return path
