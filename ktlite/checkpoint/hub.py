"""Models from Hugging Face, named `owner/name`, or `owner/name:QUANT` for one of a repository's GGUF models.

A whole copy in the cache is used as it is: it needs no network, and a new revision never arrives unasked.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from ktlite.checkpoint.gguf import hub as gguf_hub
from ktlite.checkpoint.gguf.names import ends_with_quant, find_models, prefers_safetensors
from ktlite.checkpoint.hub_cache import CachedModel
from ktlite.checkpoint.hub_client import list_files
from ktlite.checkpoint.safetensors import hub as safetensors_hub
from ktlite.checkpoint.safetensors.hub import Check
from ktlite.errors import CheckpointError

log = logging.getLogger(__name__)


class _Remote(NamedTuple):
    """A model of which the cache has no whole copy."""

    names: list[str]  # of all the repository's files
    first_split: str | None  # None unless it is a GGUF model


def fetch(name: str, check: Check, before_weights: Callable[[], None]) -> Path:
    model, _, quant = name.partition(":")
    CachedModel(model).remove_orphans()
    found = _find(model, quant, check)
    if isinstance(found, Path):
        log.info("Using %s from %s", name, found)
        return found
    log.info("Fetching %s from Hugging Face", name)
    if found.first_split:
        return gguf_hub.fetch(model, found.first_split, before_weights)
    return safetensors_hub.fetch(model, found.names, check, before_weights)


def fetch_headers(name: str, check: Check) -> AbstractContextManager[Path]:
    """The whole copy in the cache, or one that lasts for the block and whose weights are holes."""
    model, _, quant = name.partition(":")
    found = _find(model, quant, check)
    if isinstance(found, Path):
        return nullcontext(found)
    if found.first_split:
        return gguf_hub.fetch_headers(model, found.first_split)
    return safetensors_hub.fetch_headers(model, found.names, check)


def _find(model: str, quant: str, check: Check) -> Path | _Remote:
    cache = CachedModel(model)
    if not quant and (folder := cache.whole_snapshot()):
        return check(folder)
    cached = cache.whole_gguf_models()
    matches = find_models(cached, quant)
    # The cache may lack the model that is meant, so a loose match there is not enough while the hub can be asked.
    if quant and len(matches) == 1 and ends_with_quant(matches[0], quant):
        return cached[matches[0]]
    try:
        names = list_files(model)
    except CheckpointError:
        if len(matches) != 1:
            raise
        return cached[matches[0]]
    if not quant and (prefers_safetensors(names) or not find_models(names)):
        return _Remote(names, None)
    first = gguf_hub.choose(model, quant, names)
    return cached.get(first) or _Remote(names, first)
