"""What a family says about its GGUF files. Its `gguf` module has a `Translation` of that name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from ktlite.checkpoint.files import damaged
from ktlite.checkpoint.gguf.metadata import USE_USUAL_FILE, Metadata
from ktlite.checkpoint.gguf.splits import Splits
from ktlite.checkpoint.stored import Stored
from ktlite.errors import CheckpointError, ConfigError

Size = Annotated[int, Meta(gt=0)]
ExpertCount = Annotated[int, Meta(gt=0, le=4096)]  # each expert is listed, so a damaged count must not be followed

_IN_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.(.+)")


class GgufTranslation(ABC):
    """From GGUF's keys, names and order of rows to those of the publisher's release."""

    config: dict[str, Any]  # under transformers' keys
    draft_blocks = 0  # that follow the layers in the model's own files

    @abstractmethod
    def __init__(self, splits: Splits, keys: Metadata, vocab_size: int) -> None:
        """`keys` are the architecture's. It has to read or fix each of them, or call it harmless."""

    @abstractmethod
    def official_tensors(self, layer: int | None, name: str, stored: Stored) -> Mapping[str, Stored]:
        """What one of GGUF's tensors holds, or nothing if it is unknown. `name` lacks the `blk.N.` of a layer."""

    def read(self, name: str, read_stored: Callable[[str], np.ndarray]) -> np.ndarray:
        """The tensor with this official name, with its rows in their official order."""
        return read_stored(name)

    def add_draft(self, draft: Splits) -> dict[str, Mapping[str, Stored]]:
        """Extends the config by a draft head. Returns what each of its tensors holds, by GGUF's name."""
        raise ConfigError(f"This model cannot use a draft head such as {draft.first}. Leave --draft out.")


def layer_and_name(name: str) -> tuple[int | None, str]:
    match = _IN_LAYER.fullmatch(name)
    return (int(match[1]), match[2]) if match else (None, name)


def unknown_tensor(name: str, stored: Stored) -> CheckpointError:
    return CheckpointError(
        f"{stored.file} holds {name}, for which the model has no use, so its dialect is unknown. {USE_USUAL_FILE}"
    )


def unstack(name: str, stack: Stored, count: int) -> list[Stored]:
    """Each expert's matrix."""
    if len(stack.shape) != 3 or stack.shape[0] != count:
        raise damaged(stack.file, f"has {name} in the shape {list(stack.shape)}, which is not {count} experts")
    size = stack.size // count
    return [stack._replace(shape=stack.shape[1:], offset=stack.offset + at * size, size=size) for at in range(count)]


def unstack_parts(name: str, stack: Stored, count: int, parts: int) -> list[list[Stored]]:
    """Each expert's matrices, where the stack joins `parts` of one height."""
    return [cut_rows(name, joined, [joined.shape[0] // parts] * parts) for joined in unstack(name, stack, count)]


def cut_rows(name: str, matrix: Stored, heights: Sequence[int]) -> list[Stored]:
    """The matrices that were joined into this one."""
    if len(matrix.shape) != 2 or matrix.shape[0] != sum(heights):
        raise damaged(matrix.file, f"has {name} in the shape {list(matrix.shape)}, which is not {sum(heights)} rows")
    row_bytes = matrix.size // matrix.shape[0]
    parts = []
    offset = matrix.offset
    for height in heights:
        parts.append(matrix._replace(shape=(height, matrix.shape[1]), offset=offset, size=height * row_bytes))
        offset += height * row_bytes
    return parts
