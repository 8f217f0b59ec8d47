"""Download managers give a file its full length before they fill it, so its header cannot tell that it is whole."""

import logging
import os
from collections.abc import Mapping

from ktlite.checkpoint.checkpoint import Stored
from ktlite.checkpoint.files import opened
from ktlite.checkpoint.safetensors.headers import ELEMENT_BYTES
from ktlite.errors import CheckpointError

log = logging.getLogger(__name__)

_MOST_BYTES = 1 << 24


def check_finished(tensors: Mapping[str, Stored]) -> None:
    """aria2's mark is proof. Zeros are only a sign, since a file may be meant to hold them."""
    last_of_file = {stored.file: name for name, stored in sorted(tensors.items(), key=lambda item: item[1].offset)}
    for file, name in sorted(last_of_file.items()):
        if os.path.lexists(mark := f"{file}.aria2"):
            raise CheckpointError(f"{file} is not fully downloaded, as {mark} shows. Let aria2 finish it.")
        if _ends_in_zeros(tensors[name]):
            log.warning(
                "%s looks not fully downloaded: it ends in zeros, where %s should be. If so, replies will be wrong. "
                "Download it again.",
                *(file, name),
            )


def _ends_in_zeros(last: Stored) -> bool:
    """Floats are often zero, as biases and unused rows are, but no trained quantised matrix is."""
    size = min(last.size, _MOST_BYTES)
    if ELEMENT_BYTES.get(last.dtype) != 1 or not size:
        return False
    with opened(last.file) as stream:
        stream.seek(-size, os.SEEK_END)
        return stream.read() == bytes(size)
