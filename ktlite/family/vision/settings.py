"""The settings that transformers' vision encoders have in common."""

from typing import Annotated, ClassVar, Literal

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.settings import agreed
from ktlite.errors import CheckpointError
from ktlite.family.blocks.rope_config import Base, Positive
from ktlite.family.vision.tower import CHANNELS

Gelu = Literal["gelu", "gelu_pytorch_tanh"]
Small = Annotated[int, Meta(gt=0, le=256)]
Colour = tuple[float, float, float]

_DEFAULT_ROPE_BASE = 10000.0
_FOR_EACH_CHANNEL = Meta(min_length=CHANNELS, max_length=CHANNELS)


class AxialRope(Struct, frozen=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Base | None = None


class TowerConfig(Struct, frozen=True, kw_only=True):
    rope_theta: Base | None = None
    rope_parameters: AxialRope = AxialRope()

    def __post_init__(self) -> None:
        _ = self.rope_base  # it refuses spellings that disagree

    @property
    def rope_base(self) -> float:
        bases = {"rope_theta": self.rope_theta, "rope_parameters.rope_theta": self.rope_parameters.rope_theta}
        return agreed(bases) if any(bases.values()) else _DEFAULT_ROPE_BASE


class ImageSettings(Struct, frozen=True, kw_only=True):
    """A view of the whole config. The keys that it leaves are for the text model's view to follow or refuse."""

    harmless: ClassVar = ("*",)


class _Normalization(Struct, frozen=True, kw_only=True):
    # Not tuples: msgspec 0.23 crashes on a union of one with a bounded number.
    image_mean: Annotated[list[float], _FOR_EACH_CHANNEL] | float
    image_std: Annotated[list[Positive], _FOR_EACH_CHANNEL] | Positive
    rescale_factor: Positive = 1 / 255
    do_rescale: bool = True
    do_normalize: bool = True


def check_heads(width: int, heads: int) -> None:
    """For `__post_init__`."""
    if width % heads or width // heads % 4 or width // heads < 8:
        raise ValueError(f"hidden_size {width} does not give {heads} heads of 8, 12, 16 or more channels")


def read_levels(checkpoint: Checkpoint, mean: Colour, std: Colour) -> Tensor:
    """For a `Tower`. `mean` and `std` are the family's own, for a checkpoint that does not say."""
    given = {key: value for key, value in checkpoint.preprocessor_config().items() if value is not None}
    try:
        settings = msgspec.convert({"image_mean": mean, "image_std": std} | given, _Normalization)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The preprocessor's config in {checkpoint.path} is not usable: {error}.") from error
    levels = torch.arange(256, dtype=torch.float64)[:, None].repeat(1, CHANNELS)
    if settings.do_rescale:
        levels *= settings.rescale_factor
    if settings.do_normalize:
        levels = (levels - levels.new_tensor(settings.image_mean)) / levels.new_tensor(settings.image_std)
    return levels.T.float().contiguous()
