"""From an image's file to log probabilities, through both processes, against transformers' processor and model."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import Qwen2VLImageProcessorPil

import ktlite
from tests.ktlite.family.chat.checkpoints import tokenizer_of, write_files
from tests.ktlite.family.chat.formats import QWEN
from tests.ktlite.family.vision.checkpoints import IMAGE_TOKEN, MEAN, STD, QwenReference, write_seeing_qwen
from tests.ktlite.frontend.images import QWEN_MARKUP, image_url, noise

START, PAD, END = QWEN_MARKUP
PREPROCESSOR = {"patch_size": 16, "min_pixels": 64**2, "max_pixels": 256**2, "image_mean": MEAN, "image_std": STD}
SETTINGS = {"device": "cpu", "precision": "reference", "cpu_threads": 1, "max_model_len": 1024, "max_num_seqs": 1}


def with_chat(folder):
    """A token for each byte, and the image's where the model has it."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: token for token, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*QWEN.special, *QWEN.unflagged, START, END])
    tokenizer.add_special_tokens([*(f"<|{token}|>" for token in range(tokenizer.get_vocab_size(), IMAGE_TOKEN)), PAD])
    files = {"tokenizer_config": {"chat_template": QWEN.template}, "preprocessor_config": PREPROCESSOR}
    return write_files(folder, tokenizer=tokenizer.to_str(), **files)


def expected_logprobs(folder, reference, images, reply):
    inputs = Qwen2VLImageProcessorPil(**PREPROCESSOR)(images, return_tensors="pt")
    markup = "".join(START + PAD * (int(grid.prod()) // 4) + END for grid in inputs["image_grid_thw"])
    prompt = tokenizer_of(folder).encode_raw(
        "<|im_start|>system\nEffort xhigh. Use <tool_call> after </think>.\n<|im_end|>\n"
        f"<|im_start|>user\n{markup}Which is larger?<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )
    assert reply.prompt_tokens == len(prompt)
    ids = torch.tensor([prompt + reply.tokens[:-1]])
    logits = reference.model(
        input_ids=ids, mm_token_type_ids=(ids == IMAGE_TOKEN).int(), use_cache=False, **inputs
    ).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)[range(len(reply.tokens)), reply.tokens].tolist()


def test_a_chat_with_images_is_as_in_transformers(tmp_path):
    folder = with_chat(write_seeing_qwen(tmp_path))
    reference = QwenReference(folder)
    options = {"max_tokens": 4, "ignore_eos": True, "temperature": 0, "logprobs": True}
    cached = []
    with ktlite.LLM(folder, **SETTINGS) as llm:
        for seed in (1, 1, 2):  # the same images again, and then another of the same size
            images = [noise(500, 300, seed), noise(20, 45)]
            question = {"role": "user", "content": [*map(image_url, images), "Which is larger?"]}
            reply = llm.chat([question], **options)
            assert reply.logprobs == pytest.approx(expected_logprobs(folder, reference, images, reply), abs=1e-4)
            cached.append(reply.cached_tokens)
        with pytest.raises(ktlite.KtliteError, match=r"`messages\[0\].content\[0\]` is not a readable PNG"):
            llm.chat([{"role": "user", "content": [image_url(b"damaged")]}])
    assert cached == [0, 128, 0]
