"""Download managers give a file its full length before they fill it, so its header cannot tell that it is whole."""

import os
from collections.abc import Mapping

from ktlite.checkpoint.files import damaged, opened
from ktlite.checkpoint.headers import ELEMENT_BYTES, Stored
from ktlite.errors import CheckpointError

_MOST_BYTES = 1 << 24


def refuse_unfinished(tensors: Mapping[str, Stored]) -> None:
    """Floats may rightly be zero, as biases and unused rows are, but no quantised matrix is zero throughout."""
    last_of_file = {stored.file: name for name, stored in sorted(tensors.items(), key=lambda item: item[1].offset)}
    for file, name in sorted(last_of_file.items()):
        if os.path.lexists(mark := f"{file}.aria2"):
            raise CheckpointError(f"{file} is not fully downloaded, as {mark} shows. Let aria2 finish it.")
        stored = tensors[name]
        if ELEMENT_BYTES.get(stored.dtype) == 1 and (size := min(stored.size, _MOST_BYTES)):
            with opened(file) as stream:
                stream.seek(-size, os.SEEK_END)
                if stream.read() == bytes(size):
                    raise damaged(file, f"is not fully downloaded: it ends in zeros, where {name} should be")
