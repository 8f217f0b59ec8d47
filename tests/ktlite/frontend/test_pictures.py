import pytest
from PIL import Image

from ktlite.family.chat.images import Area, CellImages, ImageMarkup
from ktlite.frontend import image_files
from ktlite.frontend.pictures import Pictures, PlacedImage
from ktlite.server.backend import InvalidRequest
from ktlite.server.limits import MAX_IMAGES
from tests.ktlite.frontend.images import file_of, noise, part, png_claiming

FORMAT = CellImages(ImageMarkup(token=0), 32, {}, Area(32**2, 256**2))


@pytest.fixture
def decoded(monkeypatch):
    """The places of the images that were decoded."""
    places = []
    decode = image_files.decode
    monkeypatch.setattr(image_files, "decode", lambda part: places.append(part.place) or decode(part))
    return places


def turn(pictures, parts):
    measures = pictures.measure(parts)
    return pictures.spans([PlacedImage(0, *each) for each in zip(parts, measures, strict=True)])


def test_earlier_images_are_not_decoded_again(decoded):
    pictures = Pictures(FORMAT)
    parts = [part(noise(64, 64, seed), str(seed)) for seed in (0, 1, 0, 2)]
    first = turn(pictures, parts[:3])
    assert turn(pictures, parts)[:3] == first
    assert decoded == ["0", "1", "2"]


def test_a_conversation_that_outgrows_the_cache_decodes_only_the_excess(decoded):
    pictures = Pictures(FORMAT, cache_bytes=9 * 64 * 64 * 3)  # for eight, with their entries
    parts = [part(noise(64, 64, seed), str(seed)) for seed in range(10)]
    first = turn(pictures, parts)
    decoded.clear()
    assert turn(pictures, parts) == first
    assert len(decoded) == 2


def test_the_digest_covers_the_pixels_and_their_shape_but_not_the_file():
    wide, tall = (Image.new("RGB", size, "red") for size in [(64, 32), (32, 64)])
    spotted = wide.copy()
    spotted.putpixel((63, 31), (254, 0, 0))
    files = [wide, file_of(wide, "WEBP", lossless=True), tall, spotted]
    digests = [span.digest for span in turn(Pictures(FORMAT), list(map(part, files)))]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_a_request_past_a_limit_is_refused_before_any_image_is_decoded(decoded):
    pictures = Pictures(FORMAT)
    small = part(noise(2, 2))
    largest = [part(png_claiming(8192, 8192), f"large {index}") for index in range(16)]
    for parts, complaint in [
        ([small] * MAX_IMAGES + [part("", "last")], "`last` is past the limit of 1,000 images"),
        ([small, *largest], "`large 15` is past the limit of 1,073,741,824 pixels"),
        ([small, part(png_claiming(9000, 9000), "huge")], "`huge` has 9000 × 9000"),
    ]:
        with pytest.raises(InvalidRequest, match=complaint):
            pictures.measure(parts)
    assert not decoded
    assert len(pictures.measure([small] * MAX_IMAGES)) == MAX_IMAGES
