import random

import pytest
import tokenizers

from ktlite.checkpoint import open_checkpoint
from ktlite.errors import CheckpointError
from ktlite.family.chat.tokenizer import Detokenizer
from tests.ktlite.family.chat.checkpoints import (
    V4_SPECIAL,
    V4_UNFLAGGED,
    small_v4,
    tokenizer_of,
    vocab_size,
    word_level,
    write_files,
)


def stream(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("spelling", V4_SPECIAL + V4_UNFLAGGED)
def test_a_control_tokens_spelling_stays_text_unless_the_prompt_is_raw(tmp_path, spelling):
    tokenizer = tokenizer_of(small_v4(tmp_path))
    (plain,) = tokenizer.encode_plain([f"a{spelling}b"])
    assert not set(plain) & set(tokenizer.controls.values())
    assert tokenizer.decode(plain) == f"a{spelling}b"
    assert tokenizer.control(spelling) in tokenizer.encode_raw(f"a{spelling}b")


def test_streamed_text_is_the_librarys_for_any_tokens(tmp_path):
    tokenizer = tokenizer_of(small_v4(tmp_path))
    library = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    rng, ids = random.Random(0), range(vocab_size(tmp_path) + 3)
    for _ in range(300):
        tokens = rng.choices(ids, k=20)
        assert "".join(stream(tokenizer, tokens)) == library.decode(tokens, skip_special_tokens=True)


def test_a_character_is_held_until_it_is_whole(tmp_path):
    tokenizer = tokenizer_of(small_v4(tmp_path))
    assert stream(tokenizer, tokenizer.encode_raw("𝄞")) == ["", "", "", "𝄞", ""]


def test_each_word_of_a_word_level_tokenizer_comes_at_once(tmp_path):
    tokenizer = tokenizer_of(word_level(tmp_path))
    assert stream(tokenizer, tokenizer.encode_raw("w5 w17 w9")) == [" w5", " w17", " w9", ""]


def test_byte_fallback_and_word_markers_are_decoded(tmp_path):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁go": 0, "ing": 1, "<0xC3>": 2, "<0xA9>": 3}, "ing"))
    library.decoder = tokenizers.decoders.Metaspace()
    assert stream(tokenizer_of(write_files(tmp_path, tokenizer=library.to_str())), range(4)) == [
        " go",
        "ing",
        "",
        "é",
        "",
    ]


def test_half_a_surrogate_pair_is_replaced(tmp_path):
    tokenizer = tokenizer_of(small_v4(tmp_path))
    assert tokenizer.decode(tokenizer.encode_plain(["cut \ud83d"])[0]) == "cut \ufffd"


def test_a_damaged_file_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"tokenizer\.json.*Download"):
        open_checkpoint(
            write_files(tmp_path, config={}, tokenizer="version https://git-lfs.github.com/spec/v1")
        ).tokenizer()
