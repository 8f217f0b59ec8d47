"""Writing to a path that the user named. A slip in that name must not cost them a file."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ktlite.errors import KtliteError

_OPENING_BYTES = 4096


@dataclass(frozen=True)
class OutputFile:
    path: Path
    flag: str  # that named it
    is_ours: Callable[[Path], bool]  # whether an existing file is of the kind that is to be written

    def check(self) -> None:
        """An empty file, a pipe or a device such as /dev/stdout holds nothing that could be lost."""
        try:
            holds_data = self.path.is_block_device() or (self.path.is_file() and self.path.stat().st_size > 0)
            if holds_data and not self.is_ours(self.path):
                raise KtliteError(
                    f"{self.path} was not written by this command, so it was left as it is. "
                    f"Move it away, or choose another {self.flag}."
                )
        except OSError as error:
            raise self._unwritable(error) from None

    def write(self, text: str) -> None:
        self.check()
        try:
            self.path.write_bytes(text.encode())
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> KtliteError:
        return KtliteError(f"Cannot write {self.path}: {error.strerror}. Choose another {self.flag}.")


def begins_with(path: Path, pattern: str) -> bool:
    with path.open("rb") as file:
        return re.match(pattern.encode(), file.read(_OPENING_BYTES)) is not None
