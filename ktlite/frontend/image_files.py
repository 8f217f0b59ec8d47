"""From an image as a client sent it to what a person would see: upright, opaque, and in 8 bits of RGB."""

import base64
import contextlib
import re
from collections.abc import Iterator
from functools import reduce
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageFile, ImageFilter, UnidentifiedImageError

from ktlite.server.backend import ImagePart, InvalidRequest
from ktlite.server.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow knows many more, and runs other programs for some
_DATA_URL = re.compile(r"\s*data:[^,]*,", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s*[\w+.-]{1,32}:")
_WHITE_SPACE = b" \t\r\n"
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SEND_THE_DATA = "No URL is fetched and no file is read: send the image's data, as a data URL or in base64."
_LIMIT = f"the limit is {MAX_IMAGE_PIXELS:,} pixels, and {MAX_IMAGE_SIDE:,} on a side. Scale it down."

_UPRIGHT = {  # by EXIF orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on odd ones
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_GROUNDS = (255, 0, 127, 191, 63)  # shades to put behind a transparent image, the usual one first
_FULL_CONTRAST = 64  # in any one channel


def count_pixels(part: ImagePart) -> int:
    """From the file's header alone."""
    with _opened(part) as image:
        return image.width * image.height


def decode(part: ImagePart) -> Image.Image:
    """Of an animation, the first frame."""
    with _opened(part) as stored:
        _scale_transparent_colour(stored)
        stored.load()
        image = _in_8_bits(stored)
        if image.has_transparency_data:
            image = _on_ground(image.convert("RGBA"))
        elif image.mode != "RGB":
            image = image.convert("RGB")
        turn = _turn_upright(stored)
        return image if turn is None else image.transpose(turn)


def refusal(part: ImagePart, fault: str) -> InvalidRequest:
    return InvalidRequest(f"The image in `{part.place}` {fault}", part.place)


@contextlib.contextmanager
def _opened(part: ImagePart) -> Iterator[ImageFile.ImageFile]:
    """Refuses a size past the limits before any pixel is decoded, and whatever damage the block meets."""
    file = BytesIO(_file_bytes(part))
    try:
        image = Image.open(file, formats=_FORMATS)
        if image.width * image.height <= MAX_IMAGE_PIXELS and max(image.size) <= MAX_IMAGE_SIDE:
            yield image
            return
        fault = f"has {image.width} × {image.height} pixels; {_LIMIT}"
    except Image.DecompressionBombError:
        fault = f"has too many pixels; {_LIMIT}"
    except UnidentifiedImageError:
        fault = f"is not a readable PNG, JPEG, WebP or GIF. {_SEND_THE_DATA}"  # a path passes for base64
    except Exception as error:  # Pillow's readers raise many kinds
        fault = f"cannot be decoded ({str(error) or type(error).__name__})."
    raise refusal(part, fault)


def _file_bytes(part: ImagePart) -> bytes:
    data = part.data
    if header := _DATA_URL.match(data):
        data = data[header.end() :]
    elif not data or _OTHER_URL.match(data):
        raise refusal(part, f"has no data. {_SEND_THE_DATA}")
    try:
        return _from_base64(data.encode("ascii"))
    except ValueError:
        raise refusal(part, f"is not valid base64. {_SEND_THE_DATA}") from None


def _from_base64(text: bytes) -> bytes:
    """In either alphabet, wrapped, escaped as in a URL, and with any padding.

    Nothing else is passed over. It would shift or add bytes, and JPEG and WebP have no checksum to show that.
    """
    if b"%" in text:
        for character in b"+/=" + _WHITE_SPACE:  # `unquote` would take gigabytes for a body full of escapes
            for escape in b"%%%02X" % character, b"%%%02x" % character:
                text = text.replace(escape, bytes([character]))
    digits = text.translate(_FROM_URL_SAFE, _WHITE_SPACE).rstrip(b"=")
    return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # a viewer, too, shows a photo whose tags are damaged
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _scale_transparent_colour(image: ImageFile.ImageFile) -> None:
    """Pillow brings these PNGs' pixels to 8 bits, but not the colour that stands for transparency. Before loading."""
    if image.format != "PNG" or (colour := image.info.get("transparency")) is None:
        return
    match image.tile[0].args:
        case "L;2":
            image.info["transparency"] = colour * 0x55
        case "L;4":
            image.info["transparency"] = colour * 0x11
        case "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in colour)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow narrows 16-bit colour as it reads, but would clip 16-bit grey to white."""
    if image.mode != "I;16":
        return image
    values = np.asarray(image)
    grey = Image.fromarray((values >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _on_ground(image: Image.Image) -> Image.Image:
    """The ground is white, unless another shade hides less of what touches it, as with white text."""
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):  # as in most screenshots
        return image.convert("RGB")
    visible = alpha.point(lambda value: 255 if value else 0)
    near_ground = alpha.filter(ImageFilter.BoxBlur(1)).point(lambda value: 255 if value < 255 else 0)
    touching = ImageChops.darker(visible, near_ground)
    extremes = [reduce(pick, map(image.getchannel, "RGB")) for pick in (ImageChops.darker, ImageChops.lighter)]

    def hidden(ground: int) -> int:
        """A pixel that vanishes counts for many that only fade, or a chart's pale grid would outvote its labels."""
        distances = [abs(value - ground) for value in range(256)]
        contrasts = ImageChops.lighter(*(channel.point(distances) for channel in extremes))
        counts = contrasts.histogram(touching)[:_FULL_CONTRAST]
        return sum(count * (_FULL_CONTRAST - contrast) ** 3 for contrast, count in enumerate(counts))

    opaque = Image.new("RGB", image.size, (min(_GROUNDS, key=hidden),) * 3)
    opaque.paste(image, mask=alpha)
    return opaque
