import base64
import json
import struct
import subprocess
import sys
import zlib
from io import BytesIO
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw, ImageOps

from ktlite.frontend.image_files import count_pixels, decode
from ktlite.server.backend import InvalidRequest
from tests.ktlite.frontend.images import data_url, file_of, noise, part, png_claiming, png_of

ORANGE = (240, 120, 16)
KINDS = ("PNG", "JPEG", "WEBP", "GIF")


def seen(file):
    image = decode(part(file))
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("PNG", mode) for mode in ("RGB", "RGBA", "P", "L", "LA")),
        *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
        ("WEBP", "RGB"),
        ("GIF", "P"),
    ],
)
def test_each_format_and_mode_keeps_its_colour(kind, mode):
    image = Image.new("RGB", (9, 5), ORANGE).convert(mode, palette=Image.Palette.ADAPTIVE)
    expected = 144 if mode.startswith("L") else ORANGE
    pixels = seen(file_of(image, kind))
    assert pixels.shape == (5, 9, 3)
    assert np.abs(pixels - expected).max() <= 3


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    image = Image.fromarray(np.array([[0, 0x4040, 0x8080, 0xFFFF]], np.uint16))
    assert seen(file_of(image))[0, :, 0].tolist() == [0, 64, 128, 255]
    assert seen(file_of(image, transparency=0xFFFF))[0, :, 1].tolist() == [0, 64, 128, 255]
    assert seen(file_of(image, transparency=0))[0, :, 2].tolist() == [255, 64, 128, 255]


@pytest.mark.parametrize(
    ("depth", "colour_type", "pixels", "transparent", "ink"),
    [
        (2, 0, "40", "0001", 0),
        (4, 0, "10", "0001", 0),
        (8, 0, "0100", "0001", 0),
        (16, 2, "1234" * 3 + "3434" * 3, "1234" * 3, 0x34),
    ],
)
def test_a_pngs_transparent_colour_is_found_at_each_depth(depth, colour_type, pixels, transparent, ink):
    """The first pixel has that colour, and the second is dark ink."""
    header = struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0)
    file = png_of(IHDR=header, tRNS=bytes.fromhex(transparent), IDAT=zlib.compress(bytes.fromhex("00" + pixels)))
    assert seen(file).tolist() == [[[255] * 3, [ink] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP"])
def test_of_an_animation_the_first_frame_is_seen(kind):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in (ORANGE, "blue"))
    assert np.abs(seen(file_of(first, kind, save_all=True, append_images=[second])) - ORANGE).max() <= 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind, tmp_path):
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        noise(12, 7).save(file := tmp_path / "photo", kind, exif=exif)
        with Image.open(file) as stored:
            assert np.array_equal(seen(file.read_bytes()), ImageOps.exif_transpose(stored))
        assert seen(file.read_bytes()).shape == ((12, 7, 3) if 5 <= orientation <= 8 else (7, 12, 3))


def test_damaged_tags_do_not_cost_the_image():
    assert np.array_equal(seen(file_of(noise(4, 3), exif=b"Exif\0\0nonsense")), noise(4, 3))


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP"])
@pytest.mark.parametrize(("inks", "ground"), [([0], 255), ([255], 0), ([0, 255], 127), ([100], 255)])
def test_text_on_a_transparent_ground_stands_out(kind, inks, ground):
    """The hidden pixels have the ink's own colour, so the text would vanish with the alpha channel."""
    image = Image.new("RGBA", (60, 40), (inks[0],) * 3 + (0,))
    pen = ImageDraw.Draw(image)
    pen.fontmode = "1"
    for line, ink in enumerate(inks):
        pen.text((4, 4 + 16 * line), "Error 42", (ink, ink, ink, 255))
    is_ink = np.asarray(image)[..., 3] == 255
    pixels = seen(file_of(image, kind, lossless=True))
    assert set(pixels[~is_ink].flat) == {ground}
    assert set(pixels[is_ink].flat) == set(inks)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("black", ["#ffffbf", "#d53e4f"]),  # pale and strong colours
        ("#262626", ["#cccccc", "#4c72b0"]),  # seaborn's grid and data
        ("black", ["white", "#777777", "#e24a33"]),  # ggplot's
        ("white", ["#202060", "#d53e4f"]),
    ],
)
def test_a_transparent_chart_keeps_its_labels_though_they_have_the_fewest_pixels(text, lines):
    image = Image.new("RGBA", (200, 60))
    pen = ImageDraw.Draw(image)
    pen.fontmode = "1"
    pen.text((4, 0), "Loss", text)
    for number, colour in enumerate(lines):
        pen.line((0, 20 + 10 * number, 200, 20 + 10 * number), colour)
    pixels = seen(file_of(image))
    inks = pixels[np.asarray(image)[..., 3] == 255]
    assert np.abs(inks - pixels[-1, -1]).max(1).min() >= 48


def test_a_window_with_a_shadow_lies_on_white():
    image = Image.new("RGBA", (20, 20), (0, 0, 0, 0))
    image.paste((0, 0, 0, 51), (2, 2, 18, 18))
    image.paste((255, 255, 255, 255), (4, 4, 16, 16))
    image.paste((0, 0, 0, 255), (4, 4, 16, 16), ImageOps.expand(Image.new("L", (10, 10), 0), 1, 255))  # its frame
    assert seen(file_of(image))[10, :6, 0].tolist() == [255, 255, 204, 204, 0, 255]


def test_base64_is_taken_in_its_usual_spellings():
    file = file_of(noise(10, 10), "JPEG")
    plain = base64.b64encode(file).decode()
    assert plain.startswith("/")  # like a path
    url_safe = base64.urlsafe_b64encode(file).decode().rstrip("=")
    wrapped = base64.encodebytes(file).decode().replace("\n", "\r\n  ")
    urls = f"DATA:image/png;a=b;base64,{plain}", f"data:image/jpeg;base64,{quote(wrapped, safe='')}"
    for data in (plain, f"{plain}===", url_safe, wrapped, *urls):
        assert np.array_equal(seen(data), Image.open(BytesIO(file)))


@pytest.mark.parametrize("junk", ["...[1234 characters left out]...", "\\n" * 4, "%41%41", "AA=="])
def test_base64_with_something_else_inside_is_refused(junk):
    """Without the marks it would still decode, since a JPEG has no checksum. But it would show another picture."""
    plain = base64.b64encode(file_of(noise(64, 64), "JPEG")).decode()
    with pytest.raises(InvalidRequest, match="`here` is not valid base64"):
        decode(part(plain[:2000] + junk + plain[2000:]))


@pytest.mark.parametrize("link", ["", "https://example.invalid/a.png", "file://{}", "{}", "C:\\a.png", "~/é.png"])
def test_a_link_or_a_path_is_refused_with_the_remedy(link, tmp_path):
    noise(4, 4).save(path := tmp_path / "a.png")
    with pytest.raises(InvalidRequest, match=r"`messages\[1\]`.*send the image's data") as refusal:
        decode(part(link.format(path), "messages[1]"))
    assert refusal.value.param == "messages[1]"


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "EPS"])
def test_other_formats_are_refused(kind):
    with pytest.raises(InvalidRequest, match="not a readable PNG, JPEG, WebP or GIF"):
        count_pixels(part(file_of(noise(4, 4), kind)))


@pytest.mark.parametrize("kind", KINDS)
def test_half_a_file_is_refused(kind):
    file = file_of(noise(64, 64), kind)
    with pytest.raises(InvalidRequest, match="`here`"):
        decode(part(file[: len(file) // 2]))


FILES = [file_of(noise(6, 5), kind) for kind in KINDS]


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(FILES), st.floats(0, 1), st.binary(min_size=1, max_size=3))
def test_any_damage_gives_an_image_or_a_refusal(file, where, junk):
    start = int(where * len(file))
    try:
        assert decode(part(file[:start] + junk + file[start + len(junk) :])).mode == "RGB"
    except InvalidRequest as refusal:
        assert refusal.param == "here"


def test_the_limits_are_exact():
    assert count_pixels(part(png_claiming(8192, 8192))) == 8192**2
    assert count_pixels(part(png_claiming(1, 65535))) == 65535
    for width, height in [(8193, 8192), (1, 65536)]:
        with pytest.raises(InvalidRequest, match=f"{width} × {height} pixels; the limit is 67,108,864"):
            count_pixels(part(png_claiming(width, height)))


UNDER_A_CAP = """
import json, resource, sys, psutil
from ktlite.frontend.image_files import decode
from ktlite.server.backend import ImagePart, InvalidRequest
cap = psutil.Process().memory_info().vms + (128 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name, data in json.load(sys.stdin).items():
    try:
        decode(ImagePart(data, name, ""))
    except InvalidRequest as refusal:
        print(refusal)
"""


def test_a_small_file_that_claims_a_huge_size_is_refused_undecoded():
    _, jpeg, _, gif = FILES
    frame = jpeg.index(b"\xff\xc0") + 5
    webp = file_of(noise(6, 5), "WEBP", lossless=True)
    files = {
        "png": png_claiming(60_000, 60_000),
        "png just over": png_claiming(9000, 9000),
        "png of one column": png_claiming(1, 60_000_000),
        "animated png": png_claiming(60_000, 60_000, animated=True),
        "jpeg": jpeg[:frame] + struct.pack(">HH", 60_000, 60_000) + jpeg[frame + 4 :],
        "gif": gif[:6] + struct.pack("<HH", 60_000, 60_000) + gif[10:],
        "webp": webp[:21] + struct.pack("<I", 0x0FFFFFFF) + webp[25:],  # 16,384 on each side
    }
    sent = json.dumps({name: data_url(file) for name, file in files.items()})
    child = subprocess.run([sys.executable, "-c", UNDER_A_CAP], input=sent, capture_output=True, text=True, check=True)
    for name, refusal in zip(files, child.stdout.splitlines(), strict=True):
        assert f"`{name}`" in refusal
        # libwebp asks for its canvas as it reads the header, though it touches none of it.
        assert "the limit is" in refusal or name == "webp"
    with pytest.raises(InvalidRequest, match="the limit is"):
        decode(part(files["webp"]))
