"""Vision encoders. They are plain torch, and their weights stay in RAM until a picture needs them.

A family that can see describes its `Tower`. Its architecture then has `vision`, and its model has `encoder`.
"""

import logging
from collections.abc import Callable

import torch

from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import FLOATS
from ktlite.errors import CheckpointError
from ktlite.family.contract import Numerics
from ktlite.family.vision.encoder import Encoder
from ktlite.family.vision.tower import Tower
from ktlite.family.vision.weights import EncoderWeights
from ktlite.family.weights import WeightReader

log = logging.getLogger(__name__)

RECENT_EMBEDDINGS_BYTES = 256 << 20  # of RAM, for the pictures that were encoded last


class Vision:
    """What a checkpoint has for images. Whatever is wrong with that costs only the images, and never the text."""

    def __init__(
        self, checkpoint: Checkpoint, prefixes: tuple[str, ...], describe: Callable[[Checkpoint], Tower]
    ) -> None:
        """The encoder's tensors lie under the `prefixes`."""
        self._checkpoint = checkpoint
        self._sizes: dict[str, int] = {}
        self._refusal = ""
        self._is_loaded = False
        self._encoder: Encoder | None = None
        self.tower: Tower | None = None
        if stored := [name for name in checkpoint.tensors if name.startswith(prefixes)]:
            try:
                tower = describe(checkpoint)
                self._sizes = _verified_sizes(checkpoint, tower, stored)
                self.tower = tower
            except CheckpointError as error:
                self._refusal = str(error)

    @property
    def ram_bytes(self) -> int:
        return sum(self._sizes.values()) + RECENT_EMBEDDINGS_BYTES if self.tower else 0

    def load(self, device: torch.device, numerics: Numerics) -> Encoder | None:
        """Without a usable encoder, it logs why. Later calls give the same one, which holds nothing on the device."""
        if not self._is_loaded:
            self._encoder = self._read(device, numerics)
            self._is_loaded = True
        return self._encoder

    def _read(self, device: torch.device, numerics: Numerics) -> Encoder | None:
        if self.tower:
            reader = WeightReader(self._checkpoint, torch.device("cpu"), lambda size: None)
            dtype = numerics.activations if device.type == "cuda" else torch.float32  # few CPUs are quick at bfloat16
            try:
                return Encoder(self.tower, EncoderWeights(self._sizes, reader.tensor, device, dtype))
            except CheckpointError as error:
                self._refusal = str(error)
        if self._refusal:
            log.warning("The model cannot see images, but text is not affected. %s", self._refusal)
        else:
            log.info("The model cannot see images, because %s has no vision encoder", self._checkpoint.path)
        return None


def vision_bytes(architecture: object) -> int:
    """Of RAM."""
    vision: Vision | None = getattr(architecture, "vision", None)
    return vision.ram_bytes if vision else 0


def encoder_of(model: object) -> Encoder | None:
    return getattr(model, "encoder", None)


def _verified_sizes(checkpoint: Checkpoint, tower: Tower, stored_names: list[str]) -> dict[str, int]:
    expected = tower.tensors()
    for name, shape in expected.items():
        stored = checkpoint.tensors.get(name)
        if stored is None:
            raise CheckpointError(f"{checkpoint.path} lacks the tensor {name}.")
        if stored.dtype not in FLOATS:
            raise CheckpointError(f"{stored.file} stores {name} as {stored.dtype}, and the encoder must be in floats.")
        if stored.shape != shape:
            raise CheckpointError(
                f"{name} in {stored.file} has the shape {list(stored.shape)}, where the config calls for {list(shape)}."
            )
    if extra := [name for name in stored_names if name not in expected]:
        raise CheckpointError(f"{checkpoint.path} holds {extra[0]}, for which the encoder has no use.")
    return {name: checkpoint.tensors[name].size for name in expected}
