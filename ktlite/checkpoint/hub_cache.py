"""What Hugging Face's client leaves in its cache: a snapshot for each commit, and the parts of unfinished downloads."""

import fcntl
import re
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import psutil
from huggingface_hub import constants, snapshot_download

from ktlite.checkpoint.files import CONFIG
from ktlite.checkpoint.gguf.names import find_models, split_names
from ktlite.checkpoint.safetensors.headers import find_tensors
from ktlite.errors import CheckpointError

_NEEDED = [CONFIG, "tokenizer.json", "tokenizer_config.json"]  # beside the weights, if the commit has them
# The client never resumes such a part. Those of its older versions, which it does resume, lack the random number.
_PART = re.compile(r"(?P<blob>[^.]+)\.[0-9a-f]{8}\.incomplete")
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class CachedModel:
    def __init__(self, model: str) -> None:
        self._model = model
        self.home = Path(constants.HF_HUB_CACHE).expanduser().resolve()  # of all models
        self._root = self.home / f"models--{model.replace('/', '--')}"

    def whole_snapshot(self) -> Path | None:
        """Any program that asks for one file moves `main` to the newest commit, whose snapshot then has no weights."""
        without_tokenizer = None
        for folder in self._snapshots_with_weights():
            if (folder / "tokenizer.json").exists():
                return folder
            without_tokenizer = without_tokenizer or folder  # the client does not always know what a commit has
        return without_tokenizer

    def whole_gguf_models(self) -> dict[str, Path]:
        """The first split of each model that has all its splits here, by its name in the repository."""
        models: dict[str, Path] = {}
        for commit in self._commits():
            folder = self._root / "snapshots" / commit
            names = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
            for first in find_models(names):
                if names.issuperset(split_names(first)):
                    models.setdefault(first, folder / first)
        return models

    def has_blob(self, etag: str | None) -> bool:
        """Commits share the files that they have in common."""
        return etag is not None and (self._root / "blobs" / etag).exists()

    def bytes_stored(self, etags: Collection[str]) -> int:
        """Of these blobs and their parts. A part may have its full length before it is filled."""
        total = 0
        for file in (self._root / "blobs").glob("*"):
            if file.name.partition(".")[0] in etags:
                with suppress(OSError):  # it has just been renamed
                    status = file.stat()
                    total += min(status.st_size, 512 * status.st_blocks)
        return total

    def remove_orphans(self) -> None:
        """The parts that a killed download left. One that goes on holds its blob's lock."""
        for part, blob in self._parts():
            lock = self.home / ".locks" / self._root.name / f"{blob}.lock"
            with suppress(OSError):
                if lock.exists():
                    with lock.open("rb") as stream:
                        fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
                part.unlink()

    @contextmanager
    def leaving_no_parts(self) -> Iterator[None]:
        """The client removes its parts after an exception, but a signal that ends the process raises none."""

        def remove_and_end(number: int, frame: FrameType | None) -> None:
            with suppress(OSError, psutil.Error):
                ours = {Path(file.path) for file in psutil.Process().open_files()}
                for part, _ in self._parts():
                    if part.resolve() in ours:
                        part.unlink(missing_ok=True)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

        fatal = []
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            fatal = [number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
        for number in fatal:
            signal.signal(number, remove_and_end)
        try:
            yield
        finally:
            for number in fatal:
                signal.signal(number, signal.SIG_DFL)

    def _snapshots_with_weights(self) -> Iterator[Path]:
        for commit in self._commits():
            with suppress(OSError, ValueError, CheckpointError):
                found = snapshot_download(self._model, revision=commit, allow_patterns=_NEEDED, local_files_only=True)
                if Path(found, CONFIG).exists() and find_tensors(Path(found)):
                    yield Path(found)

    def _commits(self) -> list[str]:
        """That of `main`, then the latest to be downloaded, but none of another branch, which may be another model."""
        try:
            refs = {ref: ref.read_text().strip() for ref in (self._root / "refs").rglob("*") if ref.is_file()}
            snapshots = sorted((self._root / "snapshots").iterdir(), key=lambda folder: -folder.stat().st_mtime_ns)
        except (OSError, ValueError):
            return []
        main = refs.get(self._root / "refs/main")
        earlier = [folder.name for folder in snapshots if folder.name not in refs.values()]
        return [main, *earlier] if main else earlier

    def _parts(self) -> list[tuple[Path, str]]:
        files = (self._root / "blobs").glob("*.incomplete")
        return [(file, match["blob"]) for file in files if (match := _PART.fullmatch(file.name))]
