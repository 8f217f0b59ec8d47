"""What a model is read from: named tensors, a config, a tokenizer and a chat template, in files of any kind."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from cpu_experts.formats import FORMATS, Quantized
from ktlite.checkpoint.checksums import check_downloads
from ktlite.checkpoint.files import Stamp
from ktlite.checkpoint.holes import holds_hole, hole_refusal, refuse_unfilled_ends
from ktlite.checkpoint.settings import Settings, read_settings
from ktlite.checkpoint.stored import Stored, read_bytes
from ktlite.errors import CheckpointError

FLOATS = ("BF16", "F16", "F32")
RELEASE_KEY = "ktlite_release"  # in a config: which of its family's releases this is, where no other key tells


class Expected(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS
    may_be_zero: bool = False  # from end to end, as a norm's w in (1 + w) may be. That is then no hole


class Template(NamedTuple):
    source: str  # Jinja
    tokens: dict[str, str]  # the named special tokens, such as `eos_token`, which are its variables
    tool_use: str | None = None  # the source to render instead when there are tools, if the publisher has one


class Checkpoint(ABC):
    """Each kind of file implements the abstract members. They raise `CheckpointError` for what is damaged."""

    path: Path  # what the user named
    config: dict[str, Any]  # under transformers' keys, whatever the files call them
    config_origin: Path  # the file to name in a message about the config
    generation_origin: Path  # and about `generation_config`
    checksums: Mapping[Path, str] = {}  # the SHA-256 of each file that `check_downloads` proved to be the publisher's
    _may_be_zero: frozenset[str] = frozenset()  # by what `verify` was told

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, Stored]:
        """Found when first asked for, since the front end needs none."""

    @abstractmethod
    def generation_config(self) -> dict[str, Any]:
        """How the publisher wants it sampled, under transformers' keys. May be empty."""

    @abstractmethod
    def tokenizer(self) -> tokenizers.Tokenizer | None:
        """A new one, or None if the checkpoint has none."""

    @abstractmethod
    def chat_template(self) -> Template | None: ...

    def preprocessor_config(self) -> dict[str, Any]:
        """How the publisher prepares images, under transformers' keys. May be empty."""
        return {}

    @property
    def tensors_in_files(self) -> Mapping[str, Stored]:
        """With the scales and whatever else `tensors` hides."""
        return self.tensors

    @property
    def weight_files(self) -> dict[Path, Stamp]:
        stamps = {stored.file: stored.stamp for stored in self.tensors_in_files.values()}
        return dict(sorted(stamps.items()))

    def check_downloads(self, unread: Collection[Path] = ()) -> None:
        """Holds the files against their publisher's checksums, if there are any. The first time, it reads them all.

        The `unread` ones are spared that. Unless they have passed before, what is read of them is checked for holes.
        """
        self.checksums = check_downloads(self.weight_files, unread)
        self._refuse_unfilled()

    def settings(self, kind: type[Settings]) -> Settings:
        """The config, as a family's typed view of it. A key that the view does not account for is refused."""
        return read_settings(self.config, kind, self.config_origin)

    def verify(self, expected: Mapping[str, Expected], skipped: tuple[str, ...] = ()) -> None:
        """Every tensor must be accounted for: expected, or under one of the `skipped` prefixes."""
        self._verify_formats(expected)
        remedy = "Use the publisher's own files, all from one release."
        if missing := [name for name in expected if name not in self.tensors]:
            raise CheckpointError(f"{self._home_of(missing[0])} lacks the tensor {_first_of(missing)}. {remedy}")
        for name, want in expected.items():
            if (stored := self.tensors[name]).shape != want.shape:
                raise CheckpointError(
                    f"{self.name_in_file(name)} in {stored.file} has the shape {list(stored.shape)}, "
                    f"where {self.config_origin.name} calls for {list(want.shape)}. {remedy}"
                )
        if extra := [name for name in self.tensors if name not in expected and not name.startswith(skipped)]:
            raise CheckpointError(
                f"{self.tensors[extra[0]].file} holds {_first_of(extra)}, for which the model has no use. {remedy}"
            )
        self._may_be_zero = frozenset(name for name, want in expected.items() if want.may_be_zero)

    def read(self, name: str, index: int | None = None) -> np.ndarray:
        """A tensor's bytes in its shape, the last axis counted in bytes; or those of one `index` of its first axis.

        A quantised matrix of a GGUF file comes in whole blocks.
        Any thread may call this. It refuses a file that has changed, or that has a hole and no checksum.
        """
        stored = self.tensors[name]
        data = read_bytes(name, stored, index)
        is_trusted = stored.file in self.checksums or (name in self._may_be_zero and not data.any())
        if not is_trusted and holds_hole(self.tensors, name, index, data):
            raise hole_refusal(stored.file, self.name_in_file(name))
        return data

    def read_quantized(self, name: str) -> Quantized:
        """A tensor whose `dtype` names a weight format. As `read`, and it refuses weights that are not finite."""
        rows = self.read(name)
        return FORMATS[self.tensors[name].dtype].from_gguf(rows.reshape(-1, rows.shape[-1]))

    def kv_scales(self, attention: str) -> tuple[float, float]:
        """What to divide this module's keys and values by for an FP8 cache: as calibrated, or else 1."""
        return 1.0, 1.0

    def name_in_file(self, name: str) -> str:
        """What a message calls the tensor, so that the user finds it in the files."""
        return name

    def _refuse_unfilled(self) -> None:
        tensors = self.tensors_in_files.items()
        refuse_unfilled_ends({name: each for name, each in tensors if each.file not in self.checksums})

    def _verify_formats(self, expected: Mapping[str, Expected]) -> None:
        """Names the kind of misfit that takes most bytes, which tells a release in another format by its experts."""
        misfits: dict[tuple[str, tuple[str, ...]], list[str]] = {}
        for name, want in expected.items():
            if (stored := self.tensors.get(name)) and stored.dtype not in want.dtypes:
                misfits.setdefault((stored.dtype, want.dtypes), []).append(name)
        if misfits:
            dtype, wanted = max(misfits, key=lambda kind: sum(self.tensors[name].size for name in misfits[kind]))
            names = misfits[dtype, wanted]
            raise CheckpointError(
                f"{self.tensors[names[0]].file} stores {_first_of(names)} as {dtype}, not as {' or '.join(wanted)}. "
                "That format is unsupported: base models and requantised copies often differ in this way. "
                "Use the publisher's own release for chat."
            )

    def _home_of(self, missing: str) -> Path:
        """The file in which its neighbours by name lie, or the whole checkpoint if they do not agree."""
        names = sorted(self.tensors)
        place = bisect.bisect(names, missing)
        files = {self.tensors[name].file for name in names[max(place - 1, 0) : place + 1]}
        return files.pop() if len(files) == 1 else self.path


def _first_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"
