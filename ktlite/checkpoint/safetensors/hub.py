"""A safetensors checkpoint from Hugging Face. Only settings, templates and weights are ever fetched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ktlite.checkpoint.files import CONFIG, INDEX, names_in
from ktlite.checkpoint.hub_client import FIRST_READ, download, hollow_copy, prepare_download, read_start
from ktlite.checkpoint.safetensors.folder import read_index, refuse_pickles, weight_files
from ktlite.checkpoint.safetensors.headers import LONGEST_HEADER
from ktlite.checkpoint.safetensors.template import NAMED_TEMPLATES
from ktlite.errors import CheckpointError

_SETTINGS = (".json", ".jinja")

Check = Callable[[Path], Path]  # gets the folder once it has its config, and may refuse it


def fetch(model: str, names: list[str], check: Check, before_weights: Callable[[], None]) -> Path:
    """`names` are those of all the repository's files."""
    folder, settings, weights = _fetch_settings(model, names, check, _SETTINGS)
    missing = prepare_download(model, [name for name in weights if not (folder / name).exists()], before_weights)
    # The settings are named again, in case a commit has arrived meanwhile.
    return check(download(model, settings + weights, missing))


@contextmanager
def fetch_headers(model: str, names: list[str], check: Check) -> Iterator[Path]:
    folder, _, weights = _fetch_settings(model, names, check, (CONFIG, INDEX))
    with hollow_copy(model, weights, _fetch_header) as hollow:
        for name in {CONFIG, INDEX}.intersection(names_in(folder)):
            (hollow / name).symlink_to(folder / name)
        yield hollow


def _fetch_settings(
    model: str, names: list[str], check: Check, endings: tuple[str, ...]
) -> tuple[Path, list[str], list[str]]:
    """The folder that they went to, their names, and those of the weight files that they call for."""
    if CONFIG not in names:
        refuse_pickles(Path(model), names)
        raise CheckpointError(f"{model} has no {CONFIG}. Use the publisher's own repository.")
    top_level = [name for name in names if "/" not in name]
    templates = [name for name in names if name.startswith(f"{NAMED_TEMPLATES}/")]
    settings = [name for name in top_level + templates if name.endswith(endings)]
    folder = check(download(model, settings))
    weights = weight_files(Path(model), top_level, read_index(folder))
    refuse_pickles(Path(model), weights)
    if absent := [name for name in weights if name not in names]:
        raise CheckpointError(f"{model} lacks its file {absent[0]}. Use the publisher's own repository.")
    return folder, settings, weights


def _fetch_header(model: str, name: str) -> bytes:
    start = read_start(model, name, FIRST_READ)
    length = int.from_bytes(start[:8], "little")
    return read_start(model, name, 8 + length) if FIRST_READ - 8 < length <= LONGEST_HEADER else start
