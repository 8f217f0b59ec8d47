import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count

import numpy as np
import pytest
from llguidance import LLMatcher

from ktlite.checkpoint import open_checkpoint
from ktlite.family.chat import constraint as constraint_module
from ktlite.family.chat.constraint import Constraints
from ktlite.family.chat.lark import Lark, control, literal
from tests.ktlite.family.chat.checkpoints import real_v4, small_v4, tokenizer_of, vocab_size, write_files


def allowed(constraint, size):
    mask = np.full(-(-size // 32), -1, np.int32)
    constraint.fill_mask(mask)
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())


@pytest.mark.parametrize("size", [448, 449, 479])
def test_stop_tokens_are_allowed_exactly_where_the_grammar_may_end(tmp_path, size):
    tokenizer = tokenizer_of(small_v4(tmp_path))
    digits = {tokenizer.encode_raw(digit)[0] for digit in "79"}
    constraint = Constraints(open_checkpoint(tmp_path), size).start("start: /[79]{1,2}/", [0, 1])
    for expected in (digits, digits | {0, 1}):
        assert allowed(constraint, size) == expected
        constraint.accept(min(digits))
    assert allowed(constraint, size) == {0, 1}
    constraint.accept(1)


def test_a_control_token_is_allowed_only_where_it_is_named(tmp_path):
    tokenizer, size, lark = tokenizer_of(small_v4(tmp_path)), vocab_size(tmp_path), Lark()
    end = tokenizer.control("</think>")
    constraint = Constraints(open_checkpoint(tmp_path), size).start(
        lark.finish(lark.any_text(), control(end), literal("7")), [1]
    )
    for token in tokenizer.encode_plain(["a </think> <think>"])[0]:
        assert allowed(constraint, size) & set(tokenizer.controls.values()) == {end}
        constraint.accept(token)
    constraint.accept(end)
    assert allowed(constraint, size) == set(tokenizer.encode_raw("7"))


def test_a_bad_grammar_or_token_is_a_value_error(tmp_path):
    constraints = Constraints(open_checkpoint(small_v4(tmp_path)), vocab_size(tmp_path))
    with pytest.raises(ValueError, match="missing"):
        constraints.start("start: missing", [1])
    with pytest.raises(ValueError, match="cannot be followed"):
        constraints.start('start: "7"', [1]).accept(tokenizer_of(tmp_path).encode_raw("8")[0])


def test_a_reply_outlasts_the_lexers_table_on_matchers_from_another_thread(tmp_path, shared_data, monkeypatch):
    """This pattern fills the table in about 90 tokens of V4's vocabulary."""
    size = vocab_size(real_v4(tmp_path, shared_data))
    constraint = Constraints(open_checkpoint(tmp_path), size).start('start: /[^"]*[aeiou].{40}#{9}/', [1])
    first_matcher = constraint._matcher
    rng = random.Random(0)
    compile_matcher = constraint._new_matcher
    threads = []
    monkeypatch.setattr(
        constraint, "_new_matcher", lambda tokens: threads.append(threading.get_ident()) or compile_matcher(tokens)
    )
    with ThreadPoolExecutor(1) as compiler:
        constraint.keep_spare(compiler)
        for _ in range(110):
            constraint.accept(rng.choice(sorted(allowed(constraint, size))))
    assert constraint._matcher is not first_matcher
    assert len(threads) == 2 and threading.get_ident() not in threads


def test_a_counted_string_may_have_more_bytes_than_the_lexers_table_has_states(tmp_path, monkeypatch):
    """Until the pattern is met each byte is costly, so following this reply takes more than the usual fuel too."""
    monkeypatch.setattr(constraint_module, "_LEXER_STATES", 5000)
    tokenizer = tokenizer_of(small_v4(tmp_path))
    size = vocab_size(tmp_path)
    lark = Lark()
    grammar = lark.finish(lark.json({"type": "string", "pattern": "[>}]", "maxLength": 100_000}))
    constraint = Constraints(open_checkpoint(tmp_path), size).start(grammar, [1])
    words = random.Random(0).choices(["the quick fox ", "é", "→", "𝄞"], k=1500)
    with ThreadPoolExecutor(1) as compiler:
        constraint.keep_spare(compiler)
        for token in tokenizer.encode_raw(f'"{"".join(words)}}}"'):
            assert token in allowed(constraint, size)
            constraint.accept(token)
    assert allowed(constraint, size) == {1}


def test_no_step_follows_more_than_a_few_tokens_when_the_lexers_table_fills(tmp_path, monkeypatch):
    monkeypatch.setattr(constraint_module, "_LEXER_STATES", 2500)
    followed = []
    consume_tokens = LLMatcher.consume_tokens

    def counting(matcher, tokens):
        followed[-1] += len(tokens)
        return consume_tokens(matcher, tokens)

    class AtOnce(ThreadPoolExecutor):
        def submit(self, *job):
            wait([future := super().submit(*job)])
            return future

    monkeypatch.setattr(LLMatcher, "consume_tokens", counting)
    size = vocab_size(small_v4(tmp_path))
    lark = Lark()
    grammar = lark.finish(lark.json({"type": "string", "maxLength": 1500}))
    constraint = Constraints(open_checkpoint(tmp_path), size).start(grammar, [1])
    matchers = set()
    with AtOnce(1) as compiler:
        constraint.keep_spare(compiler)
        for token in tokenizer_of(tmp_path).encode_raw(f'"{"the quick fox  " * 100}"'):
            followed.append(0)
            assert 1 not in allowed(constraint, size)
            constraint.accept(token)
            matchers.add(constraint._matcher)
    assert allowed(constraint, size) == {1}
    assert len(matchers) > 2 and max(followed) <= 32


def test_a_reply_whose_masks_stay_slow_is_ended(tmp_path, monkeypatch):
    size = vocab_size(small_v4(tmp_path))
    constraint = Constraints(open_checkpoint(tmp_path), size).start("start: /.*/", [1])
    monkeypatch.setattr(constraint_module.time, "thread_time", count(step=0.04).__next__)
    for _ in range(200):
        allowed(constraint, size)
    monkeypatch.setattr(constraint_module.time, "thread_time", count(step=0.5).__next__)
    with pytest.raises(ValueError, match="too long"):
        for _ in range(10):
            allowed(constraint, size)


def test_nothing_is_read_until_a_grammar_is_started(tmp_path):
    constraints = Constraints(open_checkpoint(write_files(tmp_path, config={}, tokenizer="broken")), 100)
    with pytest.raises(ValueError, match="needs the checkpoint's tokenizer"):
        constraints.start('start: "7"', [1])
