"""Makes the scheduler's pictures of a request's images, and keeps them for the conversation's next turn.

A request that waits holds only its files. Its pictures, which may be a thousand times larger, are fetched when it is
sent to the scheduler. Everything here may run on a worker thread.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ktlite.family.chat.images import ImageFormat
from ktlite.frontend import image_files
from ktlite.frontend.bounded_cache import BoundedCache
from ktlite.messages import Picture, Span
from ktlite.server.backend import ImagePart
from ktlite.server.limits import MAX_IMAGES, MAX_REQUEST_PIXELS

CACHE_BYTES = 1 << 30  # about 200 screenshots

_MEASURES_BYTES = 16 << 20  # about 40,000 images


class Measure(NamedTuple):
    """Of a file that has been decoded, and so is sound."""

    key: bytes  # SHA-256 of the data as it was sent
    file_pixels: int
    picture_bytes: int
    span_length: int


class PlacedImage(NamedTuple):
    start: int  # of its span in the prompt
    part: ImagePart
    measure: Measure


class _Fitted(NamedTuple):
    picture: Picture
    digest: bytes  # as in `Span`


class Pictures:
    def __init__(self, image_format: ImageFormat, cache_bytes: int = CACHE_BYTES) -> None:
        self.markup = image_format.markup
        self._format = image_format
        self._measures: BoundedCache[bytes, Measure] = BoundedCache(_MEASURES_BYTES)
        self._fitted: BoundedCache[bytes, _Fitted] = BoundedCache(cache_bytes)

    def measure(self, parts: Sequence[ImagePart]) -> list[Measure]:
        """For all the images of a request. The limits are checked on all before any is decoded."""
        if len(parts) > MAX_IMAGES:
            raise image_files.refusal(parts[MAX_IMAGES], f"is past the limit of {MAX_IMAGES:,} images in a request.")
        keys = [hashlib.sha256(part.data.encode(errors="replace")).digest() for part in parts]
        pixels = 0
        for part, key in zip(parts, keys, strict=True):
            known = self._measures.get(key)
            pixels += known.file_pixels if known else image_files.count_pixels(part)
            if pixels > MAX_REQUEST_PIXELS:
                raise image_files.refusal(part, f"is past the limit of {MAX_REQUEST_PIXELS:,} pixels in a request.")
        return [self._measures.get(key) or self._fit(part, key)[0] for part, key in zip(parts, keys, strict=True)]

    def spans(self, images: Sequence[PlacedImage]) -> list[Span]:
        # All that are cached come first. Else each miss of a conversation that outgrows the cache would evict the next.
        found = {image.measure.key: self._fitted.get(image.measure.key) for image in images}
        spans = []
        for start, part, measure in images:
            fitted = found[measure.key] or self._fit(part, measure.key)[1]
            found[measure.key] = fitted
            spans.append(Span(start=start, length=measure.span_length, digest=fitted.digest, picture=fitted.picture))
        return spans

    def _fit(self, part: ImagePart, key: bytes) -> tuple[Measure, _Fitted]:
        image = image_files.decode(part)
        canvas = self._format.fit(image)
        pixels = memoryview(canvas.tobytes())
        digest = hashlib.sha256(struct.pack("<II", *canvas.size))
        digest.update(pixels)
        fitted = _Fitted(Picture(width=canvas.width, height=canvas.height, pixels=pixels), digest.digest())
        measure = Measure(key, image.width * image.height, len(pixels), self._format.span_length(*canvas.size))
        self._fitted.add(key, fitted, len(pixels))
        self._measures.add(key, measure, 0)
        return measure, fitted
