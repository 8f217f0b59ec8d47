import sys
import tracemalloc

import pytest

from ktlite.checkpoint import open_checkpoint
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.frontend.encoder import SegmentEncoder, refuse_huge
from ktlite.server.backend import ContextOverflow, Message, RawPrompt
from tests.ktlite.family.chat.checkpoints import small_granite, small_v4
from tests.ktlite.family.chat.formats import M2
from tests.ktlite.frontend.conversations import FrontEnd, chat, user
from tests.soak.sized_requests import peak_bytes


class Recording(Tokenizer):
    def __init__(self, folder):
        super().__init__(open_checkpoint(folder).tokenizer())
        self.seen = []

    def encode_packed(self, texts, *options):
        self.seen += texts
        return super().encode_packed(texts, *options)


@pytest.mark.parametrize(("cache_bytes", "seen"), [(1 << 20, ["new"]), (0, ["The quick", "new"])])
def test_only_new_texts_are_tokenized_while_the_cache_has_room(tmp_path, cache_bytes, seen):
    tokenizer = Recording(small_v4(tmp_path))
    encoder = SegmentEncoder(tokenizer, cache_bytes)
    first = encoder.encode(["The qu", "ick", 1, [7, 999]])
    assert first == [*tokenizer.encode_raw("The quick"), 1, 7, 999]
    tokenizer.seen.clear()
    assert encoder.encode(["The quick", 1, [7, 999], "new"]) == first + tokenizer.encode_raw("new")
    assert tokenizer.seen == seen


def test_a_huge_text_is_refused_from_a_sample(tmp_path):
    tokenizer, line = Recording(small_v4(tmp_path)), "The quick brown fox reads 12 files.\n"
    with pytest.raises(ContextOverflow) as overflow:
        refuse_huge(tokenizer, [line * 500_000], max_model_len=4096)
    assert overflow.value.prompt_tokens == pytest.approx(500_000 * len(tokenizer.encode_raw(line)), rel=0.01)
    assert sum(map(len, tokenizer.seen)) < 100_000


SIZE = 200_000
LARGE_PROMPTS = {
    "raw": lambda: RawPrompt("The quick brown fox, 12 files.\n" * (SIZE // 31)),
    "one word": lambda: chat(user("q" * SIZE)),
    "many messages": lambda: chat(*(user(f"{n:40}") for n in range(SIZE // 40))),
    "many turns": lambda: chat(
        *(Message(role=("user", "assistant")[n % 2], content=f"{n:80}") for n in range(SIZE // 80))
    ),
}


class Measured:
    """The library, whose own memory is in proportion to what it is given at once."""

    def __init__(self, library):
        self.library = library
        self.most = 0

    def __getattr__(self, method):
        def encode(texts, **options):
            self.most = max(self.most, sum(map(len, texts)))
            return getattr(self.library, method)(texts, **options)

        return encode


@pytest.mark.parametrize("unit", ["<tools ", "<tool ", "]~b]"])
def test_a_text_of_tags_takes_little_memory_to_render(tmp_path, unit):
    chat_format = FrontEnd(M2(tmp_path)).prompter.chat
    prompt = chat(user(unit * (SIZE // 4 // len(unit))))
    assert peak_bytes(lambda: chat_format.render(prompt, {})) < 20 * SIZE // 4


@pytest.mark.parametrize("make", LARGE_PROMPTS.values(), ids=LARGE_PROMPTS)
@pytest.mark.parametrize("checkpoint", [small_v4, small_granite])
def test_tokenizing_takes_little_memory_beside_its_result(tmp_path, checkpoint, make):
    front, prompt = FrontEnd(checkpoint(tmp_path)), make()
    front.tokenizer._plain = front.tokenizer._full = library = Measured(front.tokenizer._plain)
    tracemalloc.start()
    try:
        tokens = front.prompter.tokenize(prompt)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - sys.getsizeof(tokens) < 20 * SIZE + (1 << 20)  # a window costs the same for any size
    assert 0 < library.most < 20_000
