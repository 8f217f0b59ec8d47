import pytest

from ktlite.checkpoint import open_checkpoint
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.frontend.encoder import PieceEncoder, refuse_huge
from ktlite.server.backend import ContextOverflow
from tests.ktlite.family.chat.checkpoints import small_v4


class Recording(Tokenizer):
    def __init__(self, folder):
        super().__init__(open_checkpoint(folder).tokenizer())
        self.seen = []

    def encode_packed(self, texts):
        self.seen += texts
        return super().encode_packed(texts)


@pytest.mark.parametrize(("cache_bytes", "seen"), [(1 << 20, ["new"]), (0, ["The quick", "new"])])
def test_only_new_texts_are_tokenized_while_the_cache_has_room(tmp_path, cache_bytes, seen):
    tokenizer = Recording(small_v4(tmp_path))
    encoder = PieceEncoder(tokenizer, cache_bytes)
    first = encoder.encode(["The qu", "ick", 1, [7, 8]])
    assert first == [*tokenizer.encode_raw("The quick"), 1, 7, 8]
    tokenizer.seen.clear()
    assert encoder.encode(["The quick", 1, [7, 8], "new"]) == first + tokenizer.encode_raw("new")
    assert tokenizer.seen == seen


def test_a_huge_text_is_refused_from_a_sample(tmp_path):
    tokenizer, line = Recording(small_v4(tmp_path)), "The quick brown fox reads 12 files.\n"
    with pytest.raises(ContextOverflow) as overflow:
        refuse_huge(tokenizer, [line * 500_000], max_model_len=4096)
    assert overflow.value.prompt_tokens == pytest.approx(500_000 * len(tokenizer.encode_raw(line)), rel=0.01)
    assert sum(map(len, tokenizer.seen)) < 100_000
