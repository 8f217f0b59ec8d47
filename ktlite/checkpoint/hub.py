"""Models from Hugging Face. Only settings, templates and safetensors files are ever fetched."""

import glob
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url, snapshot_download

from ktlite.checkpoint.files import CONFIG, read_index, refuse_other_formats, weight_files
from ktlite.checkpoint.headers import find_tensors
from ktlite.errors import CheckpointError

log = logging.getLogger(__name__)

_SETTINGS = (".json", ".jinja")
_TIMEOUT_S = 20


def fetch(model: str, check: Callable[[Path], Path]) -> Path:
    """A whole copy in the cache is used as it is: it needs no network, and a new revision never arrives unasked."""
    if folder := _cached(model):
        log.info("Using %s from %s", model, folder)
        return check(folder)
    log.info("Fetching %s from Hugging Face", model)
    with _explained(model):
        names = [file.rfilename for file in HfApi().model_info(model, timeout=_TIMEOUT_S).siblings or []]
    if CONFIG not in names:
        refuse_other_formats(Path(model), names)
        raise CheckpointError(f"{model} has no {CONFIG}. Use the publisher's own repository.")
    top_level = [name for name in names if "/" not in name]
    folder = check(_download(model, [name for name in top_level if name.endswith(_SETTINGS)]))
    weights = weight_files(Path(model), top_level, read_index(folder))
    refuse_other_formats(Path(model), weights)
    if absent := [name for name in weights if name not in names]:
        raise CheckpointError(f"{model} lacks its file {absent[0]}. Use the publisher's own repository.")
    _require_room(model, folder, [name for name in weights if not (folder / name).exists()])
    return _download(model, weights)


def _cached(model: str) -> Path | None:
    with suppress(OSError, ValueError, CheckpointError):
        folder = Path(snapshot_download(model, allow_patterns=[CONFIG, "tokenizer*.json"], local_files_only=True))
        find_tensors(folder)
        return folder
    return None


def _download(model: str, names: list[str]) -> Path:
    with _explained(model):
        return Path(snapshot_download(model, allow_patterns=[glob.escape(name) for name in names]))


def _require_room(model: str, folder: Path, names: list[str]) -> None:
    with _explained(model):  # not every mirror's listing has sizes
        needed = sum(get_hf_file_metadata(hf_hub_url(model, name), timeout=_TIMEOUT_S).size or 0 for name in names)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise CheckpointError(
            f"{model} needs {needed / 1e9:.1f} GB more on the disk of {folder.parents[2]}, and {free / 1e9:.1f} GB is "
            "free. Make room, or set HF_HOME to a folder on a larger disk."
        )


@contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            remedy = "Make room, or set HF_HOME to a folder that you can write to."
            raise CheckpointError(f"Cannot store {model}: {error}. {remedy}") from error
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise CheckpointError(
            f"There is no folder {model} and no whole copy in the cache, and Hugging Face did not deliver it: "
            f"{reason}. Check the name and the connection; a gated model needs `hf auth login`."
        ) from error
