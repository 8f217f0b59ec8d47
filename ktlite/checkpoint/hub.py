"""Models from Hugging Face. Only settings, templates and safetensors files are ever fetched."""

import glob
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, HfFileMetadata, get_hf_file_metadata, hf_hub_url, snapshot_download
from huggingface_hub.utils import build_hf_headers, http_stream_backoff

from ktlite.checkpoint.files import CONFIG, INDEX, names_in
from ktlite.checkpoint.hub_cache import CachedModel
from ktlite.checkpoint.safetensors.folder import read_index, refuse_other_formats, weight_files
from ktlite.checkpoint.safetensors.headers import LONGEST_HEADER
from ktlite.checkpoint.safetensors.template import NAMED_TEMPLATES
from ktlite.errors import CheckpointError

log = logging.getLogger(__name__)

_SETTINGS = (".json", ".jinja")
_TIMEOUT_S = 20
_CONNECTIONS = 8
_FIRST_READ = 1 << 19  # holds most headers. Some mirrors fetch a whole range before they answer

Check = Callable[[Path], Path]  # gets the folder once it has its config, and may refuse it


def fetch(model: str, check: Check, before_weights: Callable[[], None]) -> Path:
    """A whole copy in the cache is used as it is: it needs no network, and a new revision never arrives unasked."""
    cache = CachedModel(model)
    cache.remove_orphans()
    if folder := cache.whole_snapshot():
        log.info("Using %s from %s", model, folder)
        return check(folder)
    log.info("Fetching %s from Hugging Face", model)
    folder, settings, weights = _fetch_settings(model, check, _SETTINGS)
    if needed := _bytes_to_fetch(model, [name for name in weights if not (folder / name).exists()]):
        _require_room(model, folder, needed)
        before_weights()
    # The settings are named again, in case a commit has arrived meanwhile.
    return check(_download(model, settings + weights))


@contextmanager
def fetch_headers(model: str, check: Check) -> Iterator[Path]:
    """The whole copy in the cache, or one that lasts for the block and whose weights are holes."""
    if folder := CachedModel(model).whole_snapshot():
        yield check(folder)
        return
    folder, _, weights = _fetch_settings(model, check, (CONFIG, INDEX))
    with tempfile.TemporaryDirectory(prefix="ktlite-") as hollow:
        for name in {CONFIG, INDEX}.intersection(names_in(folder)):
            Path(hollow, name).symlink_to(folder / name)
        with _explained(model), ThreadPoolExecutor(_CONNECTIONS) as connections:
            list(connections.map(lambda name: _write_header(model, name, Path(hollow, name)), weights))
        try:
            yield Path(hollow)
        except CheckpointError as error:  # the user knows the files by the repository's name
            raise CheckpointError(str(error).replace(hollow, model)) from error


def _fetch_settings(model: str, check: Check, endings: tuple[str, ...]) -> tuple[Path, list[str], list[str]]:
    """The folder that they went to, their names, and those of the weight files that they call for."""
    with _explained(model):
        names = [file.rfilename for file in HfApi().model_info(model, timeout=_TIMEOUT_S).siblings or []]
    if CONFIG not in names:
        refuse_other_formats(Path(model), names)
        raise CheckpointError(f"{model} has no {CONFIG}. Use the publisher's own repository.")
    top_level = [name for name in names if "/" not in name]
    templates = [name for name in names if name.startswith(f"{NAMED_TEMPLATES}/")]
    settings = [name for name in top_level + templates if name.endswith(endings)]
    folder = check(_download(model, settings))
    weights = weight_files(Path(model), top_level, read_index(folder))
    refuse_other_formats(Path(model), weights)
    if absent := [name for name in weights if name not in names]:
        raise CheckpointError(f"{model} lacks its file {absent[0]}. Use the publisher's own repository.")
    return folder, settings, weights


def _write_header(model: str, name: str, file: Path) -> None:
    start = _read_start(model, name, _FIRST_READ)
    length = int.from_bytes(start[:8], "little")
    if _FIRST_READ - 8 < length <= LONGEST_HEADER:
        start = _read_start(model, name, 8 + length)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(start)
    os.truncate(file, _metadata(model, name).size or 0)


def _read_start(model: str, name: str, size: int) -> bytearray:
    """The client's own reader of headers would hold a whole file in memory, if a mirror ignored its range."""
    start = bytearray()
    headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
    with http_stream_backoff("GET", hf_hub_url(model, name), headers=headers, timeout=_TIMEOUT_S) as response:
        response.raise_for_status()
        for piece in response.iter_bytes(1 << 16):
            start += piece
            if len(start) >= size:
                break
    return start


def _metadata(model: str, name: str) -> HfFileMetadata:
    """Not every mirror's listing has sizes."""
    return get_hf_file_metadata(hf_hub_url(model, name), timeout=_TIMEOUT_S, retry_on_errors=True)


def _download(model: str, names: list[str]) -> Path:
    with _explained(model), CachedModel(model).leaving_no_parts():
        return Path(snapshot_download(model, allow_patterns=[glob.escape(name) for name in names]))


def _bytes_to_fetch(model: str, names: list[str]) -> int:
    with _explained(model):
        files = [_metadata(model, name) for name in names]
    cache = CachedModel(model)
    return sum(file.size or 0 for file in files if not cache.has_blob(file.etag))


def _require_room(model: str, folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise CheckpointError(
            f"{model} needs {needed / 2**30:.1f} GB more on the disk of {folder.parents[2]}, and "
            f"{free / 2**30:.1f} GB is free. Make room, or set HF_HOME to a folder on a larger disk."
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
