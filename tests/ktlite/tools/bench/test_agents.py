from itertools import pairwise

import pytest
from click.testing import CliRunner

from ktlite.cli.bench import command
from ktlite.tools.bench import results
from ktlite.tools.synthetic.description import vocabularies
from tests.ktlite.tools.bench.other_server import other_server, token

SMALL = ["--context", "300", "--turn-tokens", "40", "--new-tokens", "12", "--turns", "2", "--agents", "1"]


def agents(url, folder, *flags):
    return CliRunner().invoke(command, ["agents", url, "--out", str(folder), *flags])


def usage(prompt_tokens, new_tokens, **more):
    return {"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": new_tokens, **more}}


def test_agents_on_a_real_server_find_their_context_cached(tmp_path, counting_server):
    assert agents(counting_server, tmp_path, *SMALL, "--agents", "2").exit_code == 0
    run = results.load(tmp_path)[0]
    [case] = run.cases
    assert (run.workload, run.prompts, case.concurrency, case.notes) == ("agents", "counting", 2, [])
    first_turn = 300 + 1 + 40
    assert (case.figures.requests, case.figures.prompt_tokens) == (4, first_turn + (12 + 40) / 2)
    assert case.figures.opening_s > 0 and case.figures.requests_per_minute > 0


@pytest.mark.parametrize("vocabulary", vocabularies())
def test_at_full_size_no_word_of_a_reply_is_in_its_prompt(tmp_path, vocabulary):
    turns = []

    def count(body):
        """As a synthetic checkpoint would, on a server that begins each prompt with a token of its own."""
        prompt = [int(word[1:]) for word in body["prompt"].split()]
        last = prompt[-1] if prompt[-1] < vocabulary else 8
        reply = range(last + 1, last + 1 + body["max_tokens"])
        if len(prompt) > 1:
            turns.append((prompt, reply))
        return [token(" ".join(f"w{word}" for word in reply), "length"), usage(1 + len(prompt), len(reply))]

    with other_server(count) as url:
        assert agents(url, tmp_path, "--agents", "1").exit_code == 0
    assert [1 + len(prompt) for prompt, _ in turns] == [100_000, 103_801, 108_181, 112_561]
    for (earlier, earlier_reply), (prompt, reply) in pairwise(turns):
        assert prompt[:-3800] == [*earlier, *earlier_reply]
        assert len(reply) == 580 and reply[-1] < vocabulary and set(reply).isdisjoint(prompt)


def test_too_many_turns_for_the_vocabulary_are_refused(tmp_path, counting_server):
    assert "too few for 400 replies" in agents(counting_server, tmp_path, *SMALL, "--turns", "400").stdout


def test_a_chat_grows_by_new_text_and_what_would_flatter_it_is_named(tmp_path):
    chats = []

    def copy(body):
        chats.append(body["messages"])
        words = sum(len(message["content"].split()) for message in body["messages"])
        piece = {"choices": [{"delta": {"content": body["messages"][-1]["content"]}, "finish_reason": "length"}]}
        return [piece, usage(words, body["max_tokens"], prompt_tokens_details={"cached_tokens": 0})]

    with other_server(copy, tokenize=lambda body: [0] * len(body["prompt"].split())) as url:
        screen = agents(url, tmp_path, *SMALL, "--api", "chat").stdout
        (tmp_path / "text").write_text("too short " * 20)
        assert (
            "longer --text"
            in agents(url, tmp_path / "short", *SMALL, "--text", str(tmp_path / "text"), "--api", "chat").stdout
        )
    chat = next(chat for chat in chats if len(chat) == 5)
    assert [message["role"] for message in chat] == ["user", "assistant", "user", "assistant", "user"]
    opening, first, second = (message["content"] for message in chat[::2])
    assert [len(text.split()) for text in (opening, first, second)] == [300, 40, 40]
    assert first not in opening and second not in opening + first
    assert "100% of the replies' text is in their prompts" in screen and "2 of 2 turns did not find" in screen
