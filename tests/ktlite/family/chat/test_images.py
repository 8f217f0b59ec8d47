"""Qwen3.5's and MiniMax-M3's images, against transformers.

M3's processor needs torchvision. It is Qwen2-VL's with other numbers, so that stands in for it.
"""

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast, Qwen2VLImageProcessorPil

from tests.ktlite.family.chat.checkpoints import write_files
from tests.ktlite.family.chat.formats import with_real_template
from tests.ktlite.frontend.images import (
    M3_MARKUP,
    SeeingFrontEnd,
    image_url,
    noise,
    one_token_each,
    seeing_m3,
    seeing_qwen,
    through_chat,
)

SIZES = [(1, 1), (15, 300), (48, 80), (42, 70), (333, 217), (700, 690), (1500, 8)]
QWEN_SIZE = {"shortest_edge": 65536, "longest_edge": 16777216}


@pytest.mark.parametrize(
    ("checkpoint", "stored", "theirs"),
    [
        (seeing_qwen, {}, {"patch_size": 16, "size": QWEN_SIZE}),
        (seeing_qwen, {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 50000}}, None),
        (seeing_qwen, {"patch_size": 16, "size": QWEN_SIZE, "min_pixels": 2000, "max_pixels": 9000}, None),
        (seeing_m3, {"size": [672, 672]}, {"size": {"shortest_edge": 3136, "longest_edge": 451584}}),
    ],
)
def test_pixels_and_token_counts_are_transformers(tmp_path, checkpoint, stored, theirs):
    front = SeeingFrontEnd(write_files(checkpoint(tmp_path), preprocessor_config=stored))
    processor = Qwen2VLImageProcessorPil(**(theirs or stored | {"size": dict(stored["size"])}))
    for size in SIZES:
        length, pixels = front.picture(noise(*size))
        expected = processor(noise(*size), do_rescale=False, do_normalize=False)
        patches, *grid = processor.patchify(pixels.transpose(2, 0, 1), processor.patch_size, 2, 2)
        assert [1, *grid] == list(expected["image_grid_thw"][0])
        assert np.array_equal(patches, expected["pixel_values"])
        assert length == len(patches) // 4


def test_a_strip_that_transformers_refuses_is_seen(tmp_path):
    length, pixels = SeeingFrontEnd(seeing_m3(tmp_path)).picture(noise(3000, 2))
    assert (length, pixels.shape) == (78, (28, 78 * 28, 3))


@pytest.mark.parametrize("stored", [{"resample": 2}, {"do_resize": False}, {"max_pixels": 0}])
def test_a_setting_that_is_not_followed_leaves_notes_and_is_named(tmp_path, stored, caplog):
    front = SeeingFrontEnd(write_files(seeing_qwen(tmp_path), preprocessor_config=stored))
    job = front.prepare(through_chat([{"role": "user", "content": [image_url(noise(4, 4))]}]))
    assert "content omitted" in front.tokenizer.decode(job.generate.prompt)
    assert next(iter(stored)) in caplog.text


@pytest.mark.parametrize("name", ["MiniMax-M3", "Qwen3.5", "Qwen3.6", "Qwen3.8"])
def test_prompts_are_those_of_the_publishers_template(name, tmp_path, shared_data):
    checkpoint = seeing_m3 if name == "MiniMax-M3" else seeing_qwen
    front = SeeingFrontEnd(checkpoint(tmp_path, with_real_template(name, shared_data)))
    image = image_url(noise(40, 30)) | {"type": "image"}
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": " Which? "}, image, image]},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [image, {"type": "text", "text": "\nTaken. "}]},
    ]
    library = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = library.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    expected = expected.replace(M3_MARKUP[1], "".join(M3_MARKUP))  # as M3's processor does
    prompt, spans = front.tokens_and_spans(through_chat(messages))
    assert len(spans) == 3
    assert one_token_each(prompt, spans) == front.tokenizer.encode_raw(expected)
