"""How DeepSeek-V4.1 takes an image: centred on a canvas of whole patches, with a token for each cell of them."""

import math
from typing import Annotated

from msgspec import Meta, Struct
from PIL import Image, ImageOps

from ktlite.checkpoint import Checkpoint
from ktlite.family.chat.images import ImageMarkup, Positive, image_settings

_GREY = (127, 127, 127)


class _Vision(Struct):
    patch_size: Positive
    downsample_ratio: Positive
    max_image_tokens: Annotated[int, Meta(ge=4)]
    min_pixels: int
    max_wh_ratio: Annotated[float, Meta(gt=0)] | None = None


class _Config(Struct):
    image_token_id: int
    vision_config: _Vision


class CanvasImages:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = image_settings(checkpoint.config, _Config, "config")
        self.markup = ImageMarkup(token=config.image_token_id, gap="\n\n")
        self._vision = config.vision_config
        self._cell = self._vision.patch_size * self._vision.downsample_ratio

    def fit(self, image: Image.Image) -> Image.Image:
        widest = self._vision.max_wh_ratio
        if widest is not None and image.width >= widest * image.height:
            return image.resize(self._canvas(widest * image.height, image.height), Image.Resampling.BICUBIC)
        width, height = self._canvas(*image.size)
        # Pillow refuses to shrink a hairline to nothing, so that is first made thick enough to leave one pixel.
        thick = max(image.width, math.ceil(image.height / height)), max(image.height, math.ceil(image.width / width))
        return ImageOps.pad(image.resize(thick), (width, height), Image.Resampling.BICUBIC, _GREY)

    def span_length(self, width: int, height: int) -> int:
        """A start, each row's cells and a newline, and an end."""
        return math.ceil(height / self._cell) * (math.ceil(width / self._cell) + 1) + 2

    def _canvas(self, width: float, height: float) -> tuple[int, int]:
        vision = self._vision
        if width * height < vision.min_pixels:
            grow = math.sqrt(vision.min_pixels / (width * height))
            width, height = int(width * grow), int(height * grow)
        patch = vision.patch_size
        canvas = math.ceil(width / patch) * patch, math.ceil(height / patch) * patch
        return canvas if self.span_length(*canvas) <= vision.max_image_tokens else self._largest_canvas(width, height)

    def _largest_canvas(self, width: float, height: float) -> tuple[int, int]:
        """Solves rows × (columns + 1) = room, for the image's own proportions."""
        room = self._vision.max_image_tokens - 2
        cell = self._cell
        columns = math.sqrt(room / (height / width) + 0.25) - 0.5
        rows = columns * (height / width)
        if columns < 1:
            return cell, room // 2 * cell
        if rows < 1:
            return (room - 1) * cell, cell
        scale = min(math.floor(columns) * cell / width, math.floor(rows) * cell / height)
        patch = self._vision.patch_size
        return math.floor(width * scale / patch) * patch, math.floor(height * scale / patch) * patch
