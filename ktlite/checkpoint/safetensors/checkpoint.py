"""The `Checkpoint` of a folder. It shows a quantised matrix as one tensor, whatever its layout in the files."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from cpu_experts.formats import Quantized
from ktlite.checkpoint.checkpoint import FLOATS, Checkpoint, Expected, Stored, Template
from ktlite.checkpoint.files import damaged, read_optional_json
from ktlite.checkpoint.safetensors.folder import CONFIG, read_config
from ktlite.checkpoint.safetensors.headers import find_tensors
from ktlite.checkpoint.safetensors.layouts import (
    Layout,
    as_one_tensor_each,
    find_layouts,
    refuse_other_layouts,
    unknown_layout,
)
from ktlite.checkpoint.safetensors.matrices import read_floats, read_layout
from ktlite.checkpoint.safetensors.quantization import ModelOptFile
from ktlite.checkpoint.safetensors.template import read_template
from ktlite.checkpoint.settings import read_settings
from ktlite.errors import CheckpointError

_EXPERT_MATRIX = re.compile(r"(.*\.experts\.)\d+(\..*weight)")


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.config = read_config(folder)
        self.config_origin = folder / CONFIG
        self.generation_origin = folder / "generation_config.json"

    @cached_property
    def tensors(self) -> Mapping[str, Stored]:
        return as_one_tensor_each(self.tensors_in_files, self._layouts)

    @cached_property
    def tensors_in_files(self) -> Mapping[str, Stored]:
        return find_tensors(self.path)

    @cached_property
    def _layouts(self) -> Mapping[str, Layout]:
        return find_layouts(self.tensors_in_files)

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        return read_optional_json(self.generation_origin)

    def generation_config(self) -> dict[str, Any]:
        return self._generation_config

    def tokenizer(self) -> tokenizers.Tokenizer | None:
        if not os.path.lexists(file := self.path / "tokenizer.json"):
            return None
        try:
            return tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(file, f"is not a readable tokenizer ({error})") from None

    def chat_template(self) -> Template | None:
        return read_template(self.path)

    def preprocessor_config(self) -> dict[str, Any]:
        """transformers 5 saves it inside the processor's config, and looks there first."""
        nested = read_optional_json(self.path / "processor_config.json").get("image_processor")
        return nested if isinstance(nested, dict) else read_optional_json(self.path / "preprocessor_config.json")

    def verify(self, expected: Mapping[str, Expected], skipped: tuple[str, ...] = ()) -> None:
        """A matrix that is expected in floats may be in any layout."""
        modelopt_file = self.path / "hf_quant_config.json"
        read_settings(read_optional_json(modelopt_file), ModelOptFile, modelopt_file)
        needed = {
            name: stored
            for name, stored in self.tensors.items()
            if not name.startswith(skipped) or f"{name.rpartition('.')[0]}.weight" in expected
        }
        refuse_other_layouts(needed)
        as_stored = dict(expected)
        for name, stored in needed.items():
            if name not in expected or expected[name].dtypes != FLOATS:
                continue
            module = name.removesuffix(".weight")
            if name in self._layouts:
                as_stored[name] = expected[name]._replace(dtypes=(stored.dtype,))
            elif stored.dtype in ("U8", "F8_E4M3") and module != name and f"{module}.scale" not in needed:
                raise unknown_layout(module, {"weight": stored})
        super().verify(as_stored, skipped)
        self._refuse_mixed_experts(expected)

    def read(self, name: str, index: int | None = None) -> np.ndarray:
        if name in self._layouts:
            raise ValueError(f"{name} is several tensors, so it takes `read_quantized`")
        return super().read(name, index)

    def read_quantized(self, name: str) -> Quantized:
        return read_layout(self._layouts[name], self.tensors_in_files, self.checksums)

    def kv_scales(self, attention: str) -> tuple[float, float]:
        return self._kv_scale(attention, "k"), self._kv_scale(attention, "v")

    def name_in_file(self, name: str) -> str:
        return self._layouts[name].codes if name in self._layouts else name

    def _kv_scale(self, attention: str, side: str) -> float:
        """Under ModelOpt's name or compressed-tensors'. Of a scale for each head, the largest."""
        for name in (f"{attention}.{side}_proj.{side}_scale", f"{attention}.{side}_scale"):
            if stored := self.tensors_in_files.get(name):
                scale = float(read_floats(name, stored).max()) if stored.dtype in FLOATS and stored.size else 0.0
                if not 0 < scale < np.inf:
                    raise damaged(stored.file, f"holds no positive float in {name}")
                return scale
        return 1.0

    def _refuse_mixed_experts(self, expected: Mapping[str, Expected]) -> None:
        """A layer's experts take each other's slots. Floats of any type become the same format."""
        firsts: dict[tuple[str, ...], str] = {}
        for match in filter(None, map(_EXPERT_MATRIX.fullmatch, expected)):
            name = match[0]
            first = firsts.setdefault(match.groups(), name)
            own, other = (self.tensors[each].dtype for each in (name, first))
            if own != other and (name in self._layouts or first in self._layouts):
                raise CheckpointError(
                    f"{self.tensors[name].file} stores {self.name_in_file(name)} as {own}, but "
                    f"{self.name_in_file(first)} is {other}. The experts of one layer must share their formats. "
                    "Use a release that quantises whole layers."
                )
