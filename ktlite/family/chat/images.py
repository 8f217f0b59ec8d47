"""What a family that can see supplies for images, and the resizing that several of them share."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct, field
from PIL import Image

from ktlite.errors import CheckpointError

Settings = TypeVar("Settings")
Positive = Annotated[int, Meta(gt=0)]


@dataclass(frozen=True, kw_only=True)
class ImageMarkup:
    """How an image stands in a prompt."""

    token: int  # at each position of its span
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    gap: str = ""  # between it and the message's other parts


class ImageFormat(Protocol):
    markup: ImageMarkup

    def fit(self, image: Image.Image) -> Image.Image:
        """An RGB image at the size at which the encoder takes it."""

    def span_length(self, width: int, height: int) -> int:
        """In tokens, for an image that has been fitted."""


def image_settings(stored: Any, kind: type[Settings], origin: str) -> Settings:
    """The keys that bear on an image's size. The encoder accounts for the others."""
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"its {origin} has a bad setting for images ({error})") from None


class Area(NamedTuple):
    """The bounds on a resized image, in pixels."""

    least: int
    most: int


class _Size(Struct):
    shortest_edge: Positive | None = None  # both are areas, whatever their names say
    longest_edge: Positive | None = None


class _Preprocessor(Struct):
    do_resize: bool = True
    resample: Literal[3] = 3  # bicubic
    size: _Size | list[int] | None = field(default_factory=_Size)  # M3's release has a list, which its code never reads
    min_pixels: Positive | None = None
    max_pixels: Positive | None = None

    def __post_init__(self) -> None:
        if not self.do_resize:
            raise ValueError("do_resize must be true")


class CellImages:
    """Qwen2-VL's way: an image is stretched to whole square cells, and each cell is a token."""

    def __init__(self, markup: ImageMarkup, cell: int, preprocessor_config: dict[str, Any], default: Area) -> None:
        self.markup = markup
        self._cell = cell
        stored = image_settings(preprocessor_config, _Preprocessor, "preprocessor config")
        size = stored.size if isinstance(stored.size, _Size) else _Size()
        self._area = Area(
            stored.min_pixels or size.shortest_edge or default.least,
            stored.max_pixels or size.longest_edge or default.most,
        )

    def fit(self, image: Image.Image) -> Image.Image:
        columns, rows = self._cells(*image.size)
        return image.resize((columns * self._cell, rows * self._cell), Image.Resampling.BICUBIC)

    def span_length(self, width: int, height: int) -> int:
        return (width // self._cell) * (height // self._cell)

    def _cells(self, width: int, height: int) -> tuple[int, int]:
        cell = self._cell
        columns, rows = round(width / cell), round(height / cell)
        area = columns * rows * cell**2
        if area > self._area.most:
            shrink = math.sqrt(width * height / self._area.most)
            return max(1, math.floor(width / shrink / cell)), max(1, math.floor(height / shrink / cell))
        if area < self._area.least:
            grow = math.sqrt(self._area.least / (width * height))
            return math.ceil(width * grow / cell), math.ceil(height * grow / cell)
        return columns, rows
