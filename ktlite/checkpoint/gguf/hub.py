"""One of a Hugging Face repository's GGUF models. Only its own splits are ever fetched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ktlite.checkpoint.gguf.header import ends_inside_header
from ktlite.checkpoint.gguf.names import find_models, listed, only_model, split_names
from ktlite.checkpoint.hub_client import FIRST_READ, download, hollow_copy, prepare_download, read_start
from ktlite.errors import CheckpointError

_GROWTH = 4


def choose(model: str, quant: str, names: list[str]) -> str:
    """The first split of the one model that `quant` names among a repository's files."""
    matches = find_models(names, quant)
    if not matches:
        others = listed(find_models(names), f"{model}:")
        raise CheckpointError(f"{model} has no GGUF file for {quant}." + (f" It has:{others}" if others else ""))
    first = only_model(matches, f"{model}:{quant}" if quant else model, f"{model}:")
    if absent := [name for name in split_names(first) if name not in names]:
        raise CheckpointError(f"{model} lacks the split {absent[0]}. Use another model, or another repository.")
    return first


def fetch(model: str, first: str, before_weights: Callable[[], None]) -> Path:
    missing = prepare_download(model, split_names(first), before_weights)
    return download(model, split_names(first), missing) / first


@contextmanager
def fetch_headers(model: str, first: str) -> Iterator[Path]:
    with hollow_copy(model, split_names(first), _fetch_header) as hollow:
        yield hollow / first


def _fetch_header(model: str, name: str) -> bytes:
    """A header does not state its length, so this asks for more until it has it all, or the whole file."""
    size = FIRST_READ
    start = read_start(model, name, size)
    while len(start) >= size and ends_inside_header(start):
        size *= _GROWTH
        start = read_start(model, name, size)
    return start
