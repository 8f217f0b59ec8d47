import json
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.ktlite.family.chat.checkpoints import real_v41
from tests.ktlite.frontend.images import SeeingFrontEnd, noise, one_token_each, pixels_of, seeing_v41, through_chat


@pytest.fixture(scope="module")
def real(tmp_path_factory, shared_data):
    return SeeingFrontEnd(real_v41(tmp_path_factory.mktemp("real"), shared_data))


def test_canvases_are_those_of_deepseeks_planner(real, shared_data):
    cases = json.loads((shared_data / "deepseek-v4.1/image-sizes.json").read_text())
    assert len(cases) == 21
    for case in cases:
        length, pixels = real.picture(Image.new("1", (case["width"], case["height"])))
        assert (length, pixels.shape) == (case["tokens"], (case["canvas_height"], case["canvas_width"], 3)), case


def test_the_image_case_gives_the_encoders_input(tmp_path, shared_data):
    tiny = shared_data / "deepseek-v4.1/tiny"
    config = json.loads((tiny / "config.json").read_text())
    expected = load_file(tiny / "expected.safetensors")
    front = SeeingFrontEnd(seeing_v41(tmp_path, **config["vision_config"]))
    length, pixels = front.picture((tiny / "image.png").read_bytes())
    rows, columns = expected["image.grid"].tolist()
    values = ((torch.tensor(pixels) / 255 - 0.5) / 0.5).bfloat16()
    patches = values.view(rows, 14, columns, 14, 3).permute(0, 2, 4, 1, 3)
    assert torch.equal(patches.flatten().float(), expected["image.patches"].flatten().float())
    assert length == (expected["image.input_ids"] == config["image_token_id"]).sum()


def test_prompts_are_those_of_deepseeks_encoder(real, shared_data):
    cases = json.loads((shared_data / "deepseek-v4.1/encoding/cases.json").read_text())
    cases = [case for case in cases if "expected_images" in case]
    assert len(cases) == 2
    for case in cases:
        options = {"tools": case.get("tools"), "chat_template_kwargs": {"thinking": case["thinking"]}}
        prompt, spans = real.tokens_and_spans(through_chat(case["messages"], **options))
        assert one_token_each(prompt, spans) == case["expected_ids"]
        for span, url in zip(spans, case["expected_images"], strict=True):
            colour = Image.open(BytesIO(b64decode(url.partition(",")[2]))).getpixel((0, 0))
            assert tuple(pixels_of(span)[200, 200]) == colour


@pytest.mark.parametrize("size", [(1, 65535), (65535, 1)])
def test_a_hairline_is_kept(tmp_path, size):
    length, pixels = SeeingFrontEnd(seeing_v41(tmp_path)).picture(Image.new("RGB", size, "red"))
    assert length == 24
    assert (pixels == (255, 0, 0)).all(axis=-1).any()


def test_an_image_past_the_widest_ratio_is_stretched(tmp_path):
    image = noise(400, 70)
    _, pixels = SeeingFrontEnd(seeing_v41(tmp_path, max_wh_ratio=2)).picture(image)
    assert np.array_equal(pixels, image.resize((140, 70), Image.Resampling.BICUBIC))
