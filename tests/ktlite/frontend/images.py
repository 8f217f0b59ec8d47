"""Images as clients send them, and the text files of small checkpoints that can see."""

import json
import struct
import zlib
from base64 import b64encode
from dataclasses import replace
from io import BytesIO

import msgspec
import numpy as np
from PIL import Image

from ktlite.server.backend import ImagePart
from ktlite.server.dialects.chat_request import ChatBody
from tests.ktlite.family.chat.checkpoints import V4_SPECIAL, V41_UNFLAGGED, small_tokenizer, tokenizer_of, write_files
from tests.ktlite.family.chat.formats import M3, QWEN
from tests.ktlite.frontend.conversations import FrontEnd

V41_IMAGE = "<｜deepseek_image｜>"
QWEN_MARKUP = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
M3_MARKUP = ("]<]start of image[>[", "]<]image[>[", "]<]end of image[>[")


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(stream := BytesIO(), kind, **options)
    return stream.getvalue()


def data_url(file):
    return "data:image/png;base64," + b64encode(file if isinstance(file, bytes) else file_of(file)).decode()


def part(file, place="here"):
    return ImagePart(file if isinstance(file, str) else data_url(file), place, "[a note]")


def image_url(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def png_of(**chunks):
    """For what Pillow cannot write."""
    file = b"\x89PNG\r\n\x1a\n"
    for name, data in (chunks | {"IEND": b""}).items():
        named = name.encode() + data
        file += struct.pack(">I", len(data)) + named + struct.pack(">I", zlib.crc32(named))
    return file


def png_claiming(width, height, animated=False):
    """A header with no pixels behind it."""
    chunks = {"IHDR": struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0)}
    if animated:  # its first frame is to be cleared, for which a reader may make room at once
        frame = struct.pack(">IIIIIHHBB", 0, width, height, 0, 0, 1, 1, 1, 0)
        chunks |= {"acTL": struct.pack(">II", 2, 0), "fcTL": frame}
    return png_of(**chunks, IDAT=zlib.compress(bytes(99)))


def through_chat(messages, **body):
    return msgspec.convert({"messages": messages, **body}, ChatBody).job().requests[0].prompt


def seeing_v41(folder, **vision):
    write_files(folder, tokenizer=small_tokenizer(tuple(V4_SPECIAL), (*V41_UNFLAGGED, V41_IMAGE)))
    vision = {"patch_size": 14, "downsample_ratio": 3, "max_image_tokens": 24, "min_pixels": 6400} | vision
    config = {"model_type": "deepseek_v41", "eos_token_id": 1, "vision_config": vision}
    return write_files(folder, config=config | {"image_token_id": tokenizer_of(folder).control(V41_IMAGE)})


def seeing_qwen(folder, chat_format=QWEN):
    return _with_markup(folder, chat_format, QWEN_MARKUP, "image_token_id")


def seeing_m3(folder, chat_format=M3):
    return _with_markup(folder, chat_format, M3_MARKUP, "image_token_index")


def _with_markup(folder, chat_format, markup, key):
    replace(chat_format, special=(*chat_format.special, *markup))(folder)
    config = json.loads((folder / "config.json").read_text())
    return write_files(folder, config=config | {"vision_config": {}, key: tokenizer_of(folder).control(markup[1])})


class SeeingFrontEnd(FrontEnd):
    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.engine.can_see = True

    def tokens_and_spans(self, conversation):
        job = self.prepare(conversation)
        return job.generate.prompt, self.prompter.pictures.spans(job.images)

    def picture(self, image):
        _, (span,) = self.tokens_and_spans(through_chat([{"role": "user", "content": [image_url(image)]}]))
        return span.length, pixels_of(span)


def pixels_of(span):
    return np.frombuffer(span.picture.pixels, np.uint8).reshape(span.picture.height, span.picture.width, 3)


def one_token_each(prompt, spans):
    """As a prompt is before a processor repeats each image's token."""
    tokens = list(prompt)
    for span in reversed(spans):
        assert len(set(tokens[span.start : span.start + span.length])) == 1
        del tokens[span.start + 1 : span.start + span.length]
    return tokens
