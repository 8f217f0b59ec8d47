import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from ktlite.family.chat import windows
from ktlite.family.chat.tokenizer import Tokenizer
from tests.ktlite.family.chat.checkpoints import real_granite, real_v4, small_v4, word_level

SIZE = 9000  # characters, which is several windows here
PROSE = Path(windows.__file__).read_text()


def jumble(parts, seed=0):
    return "".join(random.Random(seed).choices(parts, k=SIZE))[:SIZE]


def runs(seed):
    """Long runs of one thing each, whose words and merges depend on what lies far away."""
    rng = random.Random(seed)
    parts = [*" \n\t.-7aZ中🙂", "\r\n", "ab", " \n", "e\u0301"]
    return "".join(rng.choice(parts) * rng.choice([1, 2, 37, 700, 2900]) for _ in range(16))


TEXTS = [
    PROSE * 2,
    jumble("abcdefghijklmnopqrstuvwxyz"),
    jumble("0123456789"),
    jumble("你好世界的一是不了𝄞🙂"),
    jumble([*" \n\t"]),
    jumble(["<think>", "<|end_of_text|>", "｜DSML｜", " w5", "é", "\n"]),
    "xyz" + "a" * SIZE,
    "a\n" + " " * SIZE + "\nb",
    "a\n" + " " * SIZE + "b",
    "-" * 100 + "\n" * SIZE + "  \n",
    *map(runs, range(4)),
]


def with_prefix_space(folder):
    """As SentencePiece models are: a text's start is marked, its whole is one word, and tokens go around it."""
    library = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    library.normalizer = normalizers.NFC()
    library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    library.train_from_iterator(PROSE.splitlines(), trainer)
    library.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    library.save(str(folder / "tokenizer.json"))
    return folder


def check(folder, monkeypatch, bounded=True):
    monkeypatch.setattr(windows, "WINDOW", 2500)
    monkeypatch.setattr("ktlite.family.chat.tokenizer.WINDOW", 2500)
    if bounded:
        monkeypatch.setattr(windows._Window, "doubled", lambda _: pytest.fail("a window had to grow"))
    whole, ours = (tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")) for _ in range(2))
    tokenizer = Tokenizer(ours)
    for text in TEXTS:
        assert tokenizer.encode_raw(text) == whole.encode(text).ids
    texts = ["", "a", TEXTS[0], *PROSE.splitlines(), TEXTS[1], "b"]
    expected = [whole.encode(text, add_special_tokens=False).ids for text in texts]
    assert tokenizer.encode_plain(texts) == expected
    assert tokenizer.encode_raw(TEXTS[0], add_special_tokens=False) == expected[2]


@pytest.mark.parametrize(("checkpoint", "bounded"), [(small_v4, True), (with_prefix_space, True), (word_level, False)])
def test_a_long_text_gets_the_tokens_of_the_whole(tmp_path, monkeypatch, checkpoint, bounded):
    check(checkpoint(tmp_path), monkeypatch, bounded)


def test_a_long_text_gets_the_tokens_of_the_whole_from_v4(tmp_path, monkeypatch, shared_data):
    check(real_v4(tmp_path, shared_data), monkeypatch)


@pytest.mark.default_model
def test_a_long_text_gets_the_tokens_of_the_whole_from_granite(monkeypatch):
    check(real_granite(), monkeypatch)
