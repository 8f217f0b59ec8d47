"""What ktlite asks of Hugging Face, whatever the kind of checkpoint. `model` is a repository's id."""

import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, HfFileMetadata, get_hf_file_metadata, hf_hub_url, snapshot_download
from huggingface_hub.utils import build_hf_headers, http_stream_backoff, tqdm

from ktlite.checkpoint.hub_cache import CachedModel
from ktlite.checkpoint.progress import observed_progress
from ktlite.errors import CheckpointError

FIRST_READ = 1 << 19  # holds most headers. Some mirrors fetch a whole range before they answer

_TIMEOUT_S = 20
_CONNECTIONS = 8


def list_files(model: str) -> list[str]:
    """Without any name that would lead out of the folder that the file is written to."""
    with explained(model):
        names = [file.rfilename for file in HfApi().model_info(model, timeout=_TIMEOUT_S).siblings or []]
    return [name for name in names if not name.startswith("/") and ".." not in PurePosixPath(name).parts]


def read_start(model: str, name: str, size: int) -> bytes:
    """The client's own reader of headers would hold a whole file in memory, if a mirror ignored its range."""
    start = bytearray()
    headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
    with http_stream_backoff("GET", hf_hub_url(model, name), headers=headers, timeout=_TIMEOUT_S) as response:
        response.raise_for_status()
        for piece in response.iter_bytes(1 << 16):
            start += piece
            if len(start) >= size:
                break
    return bytes(start)


def _metadata(model: str, name: str) -> HfFileMetadata:
    """Not every mirror's listing has sizes."""
    return get_hf_file_metadata(hf_hub_url(model, name), timeout=_TIMEOUT_S, retry_on_errors=True)


class _NoBar(tqdm):
    """The client's own bars show no bytes in a log."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def download(model: str, names: list[str], missing: Mapping[str, int] | None = None) -> Path:
    """`missing` is from `prepare_download`. The progress of those blobs is shown."""
    cache = CachedModel(model)
    blobs = missing or {}
    shown = observed_progress(f"Downloading {model}", sum(blobs.values()), lambda: cache.bytes_stored(blobs))
    with explained(model), cache.leaving_no_parts(), shown if blobs else nullcontext():
        patterns = [glob.escape(name) for name in names]
        return Path(snapshot_download(model, allow_patterns=patterns, tqdm_class=_NoBar))


def prepare_download(model: str, names: list[str], before_weights: Callable[[], None]) -> dict[str, int]:
    """The size of each blob that the cache lacks. Refuses them if the disk has no room, or calls `before_weights`."""
    with explained(model):
        files = [_metadata(model, name) for name in names]
    cache = CachedModel(model)
    missing = {str(file.etag): file.size or 0 for file in files if not cache.has_blob(file.etag)}
    needed = sum(missing.values())
    if not needed:
        return {}
    with explained(model):
        cache.home.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache.home).free
    if needed > free:
        raise CheckpointError(
            f"{model} needs {needed / 2**30:.1f} GB more on the disk of {cache.home}, and "
            f"{free / 2**30:.1f} GB is free. Make room, or set HF_HOME to a folder on a larger disk."
        )
    before_weights()
    return missing


@contextmanager
def hollow_copy(model: str, names: list[str], fetch_header: Callable[[str, str], bytes]) -> Iterator[Path]:
    """A folder that lasts for the block. These files have their true sizes in it, but are holes after their headers."""
    with tempfile.TemporaryDirectory(prefix="ktlite-") as hollow:

        def write(name: str) -> None:
            file = Path(hollow, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(fetch_header(model, name))
            os.truncate(file, _metadata(model, name).size or 0)

        with explained(model), ThreadPoolExecutor(_CONNECTIONS) as connections:
            list(connections.map(write, names))
        try:
            yield Path(hollow)
        except CheckpointError as error:  # the user knows the files by the repository's name
            raise CheckpointError(str(error).replace(hollow, model)) from error


@contextmanager
def explained(model: str) -> Iterator[None]:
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
