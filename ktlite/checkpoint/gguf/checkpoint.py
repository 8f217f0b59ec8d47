"""The `Checkpoint` of GGUF files. It shows them as the publisher's release, but each matrix keeps its GGUF type."""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from cpu_experts.formats import GGUF_FORMATS
from ktlite.checkpoint.checkpoint import FLOATS, Checkpoint, Expected, Template
from ktlite.checkpoint.files import Stamp, damaged
from ktlite.checkpoint.gguf.splits import Splits
from ktlite.checkpoint.gguf.translation import GgufTranslation, Size, layer_and_name, unknown_tensor
from ktlite.checkpoint.gguf.vocabulary import Vocabulary
from ktlite.checkpoint.holes import ends_in_zeros, hole_refusal
from ktlite.checkpoint.stored import Stored
from ktlite.errors import CheckpointError

FindTranslation = Callable[[str, Path], type[GgufTranslation]]  # gets the architecture and its file, and may refuse it


class _Tensor(NamedTuple):
    """One of GGUF's tensors."""

    name: str
    file: Path
    parts: Mapping[str, Stored]  # what it holds, under the official names


class GgufCheckpoint(Checkpoint):
    def __init__(self, first_split: Path, find_translation: FindTranslation, draft: Path | None = None) -> None:
        """`draft` is the first split of a separate draft head, whose tensors join the model's."""
        self.path = first_split
        self.config_origin = first_split
        self.generation_origin = first_split
        self._splits = splits = Splits(first_split)
        architecture = splits.metadata.get("general.architecture", str)
        translation = find_translation(architecture, first_split)
        self._vocabulary = Vocabulary(splits.metadata, first_split)
        keys = splits.metadata.under(architecture)
        vocab_size = len(self._vocabulary.tokens) or keys.get("vocab_size", Size)
        keys.fix({"vocab_size": vocab_size})
        self._translation = translation(splits, keys, vocab_size)
        self.config = self._translation.config
        self._stamps = dict(splits.stamps)
        self._draft_tensors: list[_Tensor] = []
        if draft:
            head = Splits(draft)
            self._stamps |= head.stamps
            holds = self._translation.add_draft(head)
            self._draft_tensors = [_Tensor(name, head.tensors[name].file, parts) for name, parts in holds.items()]

    @cached_property
    def tensors(self) -> Mapping[str, Stored]:
        tensors: dict[str, Stored] = {}
        for name, file, parts in self._own_tensors:
            if twice := parts.keys() & tensors.keys():
                raise CheckpointError(f"{file} holds {min(twice)} twice, once in {name}. Use another file.")
            tensors |= parts
        return tensors

    @property
    def weight_files(self) -> dict[Path, Stamp]:
        """With a first split that has only the metadata."""
        return self._stamps

    def generation_config(self) -> dict[str, Any]:
        return self._vocabulary.generation_config()

    def tokenizer(self) -> tokenizers.Tokenizer | None:
        return self._vocabulary.tokenizer()

    def chat_template(self) -> Template | None:
        return self._vocabulary.chat_template()

    def verify(self, expected: Mapping[str, Expected], skipped: tuple[str, ...] = ()) -> None:
        """Any matrix may have any type, whatever it has in the publisher's release, and its blocks hold its scales."""
        as_gguf = {}
        for name, want in expected.items():
            if len(want.shape) < 2 or "I32" in want.dtypes:
                as_gguf[name] = want
            elif not name.endswith(".scale"):
                as_gguf[name] = Expected(want.shape, (*FLOATS, *GGUF_FORMATS))
        super().verify(as_gguf, skipped)

    def read(self, name: str, index: int | None = None) -> np.ndarray:
        rows = self._translation.read(name, self._read_stored)
        return rows if index is None else rows[index]

    def name_in_file(self, name: str) -> str:
        in_file = next((tensor.name for tensor in self._own_tensors if name in tensor.parts), None)
        return f"{in_file} ({name})" if in_file else name

    def _read_stored(self, name: str) -> np.ndarray:
        stored = self.tensors[name]
        rows = super().read(name)
        if stored.dtype in GGUF_FORMATS and not GGUF_FORMATS[stored.dtype].has_finite_scales(rows):
            raise damaged(stored.file, f"holds NaN or infinity in {self.name_in_file(name)}")
        return rows

    def _refuse_unfilled(self) -> None:
        """Looks at the end of each tensor, which finds a large hole in seconds, long before loading would.

        Any expert could be dead, but not all of a stack, nor several at the end of a file.
        """
        last_in_file = {tensor.file: tensor.name for tensor in self._own_tensors}
        for name, file, parts in self._own_tensors:
            if file in self.checksums:
                continue
            zeros = list(takewhile(lambda part: ends_in_zeros(self.tensors[part]), reversed(list(parts))))
            if len(zeros) > 1 and (len(zeros) == len(parts) or name == last_in_file[file]):
                raise hole_refusal(file, name)
            if zeros:
                self.read(zeros[-1])

    @cached_property
    def _own_tensors(self) -> list[_Tensor]:
        """In the order of their bytes."""
        present = {layer_and_name(name)[0] for name in self._splits.tensors}
        if 0 not in present:
            raise CheckpointError(f"{self.path} has no first layer. If it is a draft head, pass it as --draft.")
        layers = self.config["num_hidden_layers"]
        if (absent := next((layer for layer in range(layers) if layer not in present), None)) is not None:
            raise CheckpointError(f"{self.path} has no tensor of blk.{absent}, although its block_count is {layers}.")
        tensors = []
        for name, stored in self._splits.tensors.items():
            layer, own_name = layer_and_name(name)
            parts = self._translation.official_tensors(layer, own_name, stored)
            if not parts or (layer is not None and layer >= layers + self._translation.draft_blocks):
                raise unknown_tensor(name, stored)
            tensors.append(_Tensor(name, stored.file, parts))
        return tensors + self._draft_tensors
