"""From the name that the user gave to a path on this machine."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ktlite.checkpoint import open_checkpoint
from ktlite.checkpoint.files import unreadable
from ktlite.checkpoint.gguf.names import is_gguf_name
from ktlite.checkpoint.gguf.splits import first_split
from ktlite.errors import CheckpointError

Vet = Callable[[dict[str, Any], Path], object]  # gets a folder's config and its file, and may refuse the model


def locate(model: str, vet: Vet = lambda config, file: None, before_weights: Callable[[], None] = lambda: None) -> Path:
    """A local path, or a Hugging Face repository, downloaded unless it is in the cache. Of GGUF files, the first.

    `before_weights` is called if any are to be fetched, and may refuse that.
    """
    if path := local_path(model):
        return first_split(path) or _vetted(vet, path)

    from ktlite.checkpoint.hub import fetch  # slow to import, and local paths do not need it

    return fetch(model, partial(_vetted, vet), before_weights)


def locate_headers(model: str, vet: Vet) -> AbstractContextManager[Path]:
    """Like `locate`, but weights that would have to be downloaded are left as holes in their files."""
    if local_path(model):
        return nullcontext(locate(model, vet))

    from ktlite.checkpoint.hub import fetch_headers

    return fetch_headers(model, partial(_vetted, vet))


def local_path(model: str) -> Path | None:
    """None for a Hugging Face id."""
    path = Path(model).expanduser()
    try:
        if path.exists() or (path.is_symlink() and is_gguf_name(model)):
            return path
    except OSError as error:
        raise unreadable(path, error) from error
    if is_gguf_name(model) and ":" not in model:
        raise CheckpointError(f"There is no file {path}. For one on Hugging Face, write owner/name:FILE.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:.+)?", model):
        raise CheckpointError(
            f"There is no folder {path}, and it is not a Hugging Face id such as owner/name or owner/name:Q4_K_M."
        )
    return None


def _vetted(vet: Vet, folder: Path) -> Path:
    checkpoint = open_checkpoint(folder)
    vet(checkpoint.config, checkpoint.config_origin)
    return folder
