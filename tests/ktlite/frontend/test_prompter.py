import pytest

from ktlite import messages
from ktlite.checkpoint import open_checkpoint
from ktlite.errors import CheckpointError
from ktlite.frontend.prompter import Prompter
from ktlite.server.backend import ContextOverflow, InvalidRequest, Message, RawPrompt, Sampling
from tests.ktlite.family.chat.checkpoints import small_granite, small_v4, word_level, write_files
from tests.ktlite.frontend.conversations import FrontEnd, chat, user


@pytest.fixture
def front(tmp_path):
    return FrontEnd(word_level(tmp_path), max_model_len=10)


def test_limits_are_clamped_to_the_room_left(front):
    for asked, given in [(None, 7), (32_000, 7), (2, 2), (0, 0)]:
        generate = front.prepare(RawPrompt("w5 w6 w7"), max_tokens=asked, min_tokens=50).generate
        assert (generate.prompt, generate.max_tokens, generate.min_tokens) == ([5, 6, 7], given, given)


def test_a_full_context_can_be_scored_but_not_continued(front):
    assert front.prepare(RawPrompt([5] * 10), max_tokens=0).generate.max_tokens == 0
    with pytest.raises(ContextOverflow) as overflow:
        front.prepare(RawPrompt([5] * 10))
    assert (overflow.value.prompt_tokens, overflow.value.max_model_len) == (10, 10)


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        (RawPrompt(""), {}, "empty"),
        (RawPrompt([5, 100]), {}, "100 in prompt"),
        (RawPrompt([-1]), {}, "-1 in prompt"),
        (RawPrompt([5]), {"sampling": Sampling(logit_bias={100: 1.0})}, "100 in logit_bias"),
        (RawPrompt([5]), {"stop_token_ids": (100,)}, "100 in stop_token_ids"),
        (chat(), {}, "cannot chat.*has no token.*/v1/completions"),
    ],
)
def test_bad_requests_are_refused_with_the_cause(front, prompt, options, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        front.prepare(prompt, **options)


def test_text_cannot_reach_past_a_vocabulary_smaller_than_the_tokenizers(front):
    front.engine = messages.Ready(max_model_len=10, vocab_size=50)
    with pytest.raises(InvalidRequest, match="50 in prompt"):
        front.prepare(RawPrompt("w49 w50"))


def test_defaults_come_from_the_checkpoint(tmp_path):
    settings = {"eos_token_id": [3, 4], "temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": None}
    front = FrontEnd(write_files(word_level(tmp_path), generation_config=settings))
    generate = front.prepare(RawPrompt([5]), sampling=Sampling(top_k=0, presence_penalty=0.5)).generate
    assert generate.sampling == messages.Sampling(temperature=0.6, top_p=0.9, presence_penalty=0.5)
    assert generate.stop_tokens == [3, 4]
    assert front.prepare(RawPrompt([5]), ignore_eos=True).generate.stop_tokens == []


def test_a_requests_stop_tokens_join_the_models_and_outlast_ignore_eos(front):
    assert front.prepare(RawPrompt([5]), stop_token_ids=(9,)).generate.stop_tokens == [1, 9]
    assert front.prepare(RawPrompt([5]), stop_token_ids=(9,), ignore_eos=True).generate.stop_tokens == [9]


def test_a_budget_applies_only_to_a_reply_that_starts_in_reasoning(tmp_path):
    v4 = FrontEnd(small_v4(tmp_path / "v4"))
    budget = messages.ReasoningBudget(5, v4.tokenizer.control("</think>"))
    assert v4.prepare(chat(reasoning_budget=5)).generate.reasoning_budget == budget
    assert v4.prepare(chat(reasoning_budget=5, thinking=False)).generate.reasoning_budget is None
    granite = FrontEnd(small_granite(tmp_path / "granite"))
    assert granite.prepare(chat(reasoning_budget=5)).generate.reasoning_budget is None


def test_unfinished_reasoning_is_continued(tmp_path):
    front = FrontEnd(small_v4(tmp_path))
    begun = user("Hi"), Message(role="assistant", reasoning="First, ")
    options = {"continue_final_message": True, "continue_reasoning": True}
    assert front.prompt_text(chat(*begun, **options)).endswith("Hi<｜Assistant｜><think>First, ")
    reply = front.reply(chat(*begun, **options), "greet.</think>Hello")
    assert (reply.reasoning, reply.text) == ("greet.", "Hello")
    with pytest.raises(InvalidRequest, match="thinking is off"):
        front.prepare(chat(*begun, thinking=False, **options))


def test_without_a_tokenizer_only_ids_are_served(tmp_path):
    front = FrontEnd(write_files(tmp_path, config={"model_type": "granitemoe", "eos_token_id": 1}))
    reply = front.reply(RawPrompt([5]), [6, 7])
    assert ([event.token for event in reply.events[:-1]], reply.text) == ([6, 7, 1], "")
    for prompt, options in [(RawPrompt("Hi"), {}), (chat(), {}), (RawPrompt([5]), {"stop": ("x",)})]:
        with pytest.raises(InvalidRequest, match=r"no tokenizer"):
            front.prepare(prompt, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [("config", "{"), ("config", []), ("generation_config", {"temperature": "hot"}), ("tokenizer", {})],
)
def test_a_damaged_file_is_named_with_a_remedy(tmp_path, name, content):
    with pytest.raises(CheckpointError, match=rf"/{name}\.json.*ownload it again"):
        Prompter(open_checkpoint(write_files(word_level(tmp_path), **{name: content})))
