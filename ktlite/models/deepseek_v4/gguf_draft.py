"""A draft head in a GGUF file of its own: mainline's DSpark or MTP, or ds4's MTP.

Its other keys are not checked. The model verifies every draft, so a head that does not suit it only costs speed.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from ktlite.checkpoint.gguf.splits import Splits
from ktlite.checkpoint.gguf.translation import Size, cut_rows, layer_and_name, unknown_tensor
from ktlite.checkpoint.stored import Stored
from ktlite.errors import CheckpointError
from ktlite.models.deepseek_v4.gguf_names import DRAFT_INPUTS, DRAFT_OUTPUTS, layer_tensors

_FUSED = "nextn.eh_proj.weight"
_PROJECTIONS = ("mtp.0.e_proj.weight", "mtp.0.h_proj.weight")
_MODELS_OWN = ("token_embd.weight", "output.weight", "output_norm.weight")  # mainline's MTP file repeats them


class DraftFile:
    def __init__(self, splits: Splits, config: Mapping[str, Any]) -> None:
        layers = config["num_hidden_layers"]
        self._experts = config["n_routed_experts"]
        self._is_fused = f"blk.{layers}.{_FUSED}" in splits.tensors
        self._first_block = layers if self._is_fused else 0
        self._blocks = 1
        self.config: dict[str, Any] = {}  # what it adds to the model's
        if "markov_w1.weight" in splits.tensors and "fc.weight" in splits.tensors:
            self._blocks = len({layer_and_name(name)[0] for name in splits.tensors} - {None}) or 1
            self.config = _dspark_config(splits, layers)
        elif not self._is_fused and _PROJECTIONS[0] not in splits.tensors:
            raise CheckpointError(f"{splits.first} holds no MTP or DSpark head for a DeepSeek-V4 of {layers} layers.")
        self.config["compress_ratios"] = config["compress_ratios"] + [0] * self._blocks
        self.tensors: dict[str, Mapping[str, Stored]] = {}
        for name, stored in splits.tensors.items():
            if self._is_fused and name in _MODELS_OWN:
                continue
            self.tensors[name] = self._official_tensors(name, stored)
            if not self.tensors[name]:
                raise unknown_tensor(name, stored)

    def read(self, name: str, read_stored: Callable[[str], np.ndarray]) -> np.ndarray:
        """Each fused row is a row of e_proj and then one of h_proj, so as rows of half the length they alternate."""
        if not self._is_fused or name not in _PROJECTIONS:
            return read_stored(name)
        alternating = np.concatenate([read_stored(half) for half in _PROJECTIONS])
        return alternating[_PROJECTIONS.index(name) :: 2].copy()

    def _official_tensors(self, whole_name: str, stored: Stored) -> dict[str, Stored]:
        layer, name = layer_and_name(whole_name.removeprefix("mtp.0."))
        if name == _FUSED:
            height = stored.shape[0]
            alternating = stored._replace(shape=(2 * height, stored.shape[-1] // 2))
            return dict(zip(_PROJECTIONS, cut_rows(whole_name, alternating, (height, height)), strict=True))
        if name == "conf_proj.weight" and len(stored.shape) == 1:  # llama.cpp's quantiser drops an axis of one row
            stored = stored._replace(shape=(1, *stored.shape))
        if name in DRAFT_INPUTS:
            return {f"mtp.0.{DRAFT_INPUTS[name]}": stored}
        if name in DRAFT_OUTPUTS:
            return {f"mtp.{self._blocks - 1}.{DRAFT_OUTPUTS[name]}": stored}
        block = 0 if layer is None else layer - self._first_block
        return layer_tensors(f"mtp.{block}", name, stored, self._experts)


def _dspark_config(splits: Splits, layers: int) -> dict[str, Any]:
    counted_from_one = splits.metadata.get("dflash.target_layers", list[Annotated[int, Meta(ge=1, le=layers)]])
    return {
        "dspark_block_size": splits.metadata.get("dflash.block_size", Size),
        "dspark_noise_token_id": splits.metadata.get("tokenizer.ggml.mask_token_id", int),
        "dspark_target_layer_ids": [layer - 1 for layer in counted_from_one],
        "dspark_markov_rank": splits.tensors["markov_w1.weight"].shape[-1],
    }
