import gzip
import json
import random

import pytest
import tokenizers

from ktlite.errors import CheckpointError
from ktlite.family.chat.chat_format import Recommended
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.frontend.defaults import Defaults
from ktlite.models import family_module, open_model
from ktlite.server.backend import Conversation, Message

PIECES = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "the",
    "It's",
    "x_y(",
    "1234567",
    "3.14",
    "日本語",
    "カナ",
    "e\u0301",
    "🙂",
    "$#",
    "й",
]


def texts(*more):
    rng = random.Random(0)
    return ["".join(rng.choices([*PIECES, *more], k=rng.randrange(30))) for _ in range(300)]


def assert_equal(rebuilt, official, *added):
    assert rebuilt.get_vocab() == official.get_vocab()
    assert rebuilt.get_added_tokens_decoder().keys() == official.get_added_tokens_decoder().keys()
    for text in texts(*added):
        ids = official.encode(text).ids
        assert rebuilt.encode(text).ids == ids
        assert rebuilt.decode(ids, skip_special_tokens=False) == text


@pytest.fixture
def opening(granite_gguf, tmp_path):
    return lambda keys: open_model(granite_gguf.changed(keys).write(tmp_path / "m.gguf"))


def test_v4_s_tokenizer_is_the_official_one(shared_data, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(
        gzip.decompress((shared_data / "gguf/flash-0731-metadata.gguf.gz").read_bytes())
    )
    official = gzip.decompress((shared_data / "deepseek-v4/tokenizer.json.gz").read_bytes())
    added = ["<｜User｜>", "<think>", "</think>", "｜DSML｜", "<｜end▁of▁sentence｜>"]
    assert_equal(open_model(file).tokenizer(), tokenizers.Tokenizer.from_buffer(official), *added)


def test_a_tokenizer_like_granite_s_is_rebuilt(opening):
    official = tokenizers.ByteLevelBPETokenizer()
    official.train_from_iterator(texts(), vocab_size=301, special_tokens=["<|end|>"], show_progress=False)
    keys = {
        "tokenizer.ggml.tokens": [official.id_to_token(token) for token in range(301)],
        "tokenizer.ggml.token_type": [3] + [1] * 300,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in json.loads(official.to_str())["model"]["merges"]],
    }
    assert_equal(opening(keys).tokenizer(), official, "<|end|>")


def test_without_merges_each_byte_is_a_token_and_padding_has_no_text(opening):
    tokenizer = Tokenizer(opening({"tokenizer.ggml.pre": None, "tokenizer.ggml.add_bos_token": True}).tokenizer())
    bos, *ids = tokenizer.encode_raw("é 1</s>")
    assert (bos, list(map(tokenizer.token_bytes, ids))) == (0, [b"\xc3", b"\xa9", b" ", b"1", b"</s>"])
    assert tokenizer.token_bytes(300) == b""


@pytest.mark.parametrize(
    "keys",
    [{"merges": ["no such"]}, {"merges": ["a b c"]}, {"token_type": [1]}, {"add_bos_token": True, "bos_token_id": 301}],
)
def test_a_damaged_tokenizer_is_refused(opening, keys):
    with pytest.raises(CheckpointError, match=r"m\.gguf .*token"):
        opening({f"tokenizer.ggml.{key}": value for key, value in keys.items()}).tokenizer()


def test_the_template_and_the_sampling_defaults(opening):
    sampling = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "penalty_repeat": 1.1}
    keys = {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b", "tokenizer.ggml.eot_token_id": 7}
    checkpoint = opening(keys | {f"general.sampling.{key}": value for key, value in sampling.items()})
    assert checkpoint.chat_template() == ("a", {"bos_token": "<s>", "eos_token": "</s>"}, "b")
    assert Defaults.read(checkpoint, Recommended(), {}) == Defaults([1, 7], True, 0.6, 0.95, 20, 0.05, 1.1)
    assert opening({}).chat_template() is None


def test_the_release_chooses_the_wording_of_an_effort(shared_data):
    def head(release, effort):
        checkpoint = open_model(shared_data / "gguf/tiny-v4-MXFP4_MOE.gguf", release)
        chat = family_module(checkpoint.config, "chat").chat_format(checkpoint, Tokenizer(checkpoint.tokenizer()))
        return chat.render(Conversation(messages=[Message(role="user", content="Hi")], effort=effort), {}).head

    assert head("auto", "high") == head("0731", "low") != head("0731", "high") == head("auto", "max")
