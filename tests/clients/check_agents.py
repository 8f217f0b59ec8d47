"""Each agent runs a tool loop against the real server and each chat format. Only the model's tokens are scripted."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest

from ktlite.server import ServerSettings
from tests.clients.agents import AGENTS, COMMAND, CONTEXT, KEY
from tests.ktlite.family.chat.checkpoints import (
    real_v4,
    real_v41,
    small_v4,
    small_v41,
    spelt_out,
    tokenizer_of,
    vocab_size,
)
from tests.ktlite.family.chat.formats import REAL_TEMPLATES, with_real_template
from tests.ktlite.frontend.scripted_engine import Unfinished, scripted_server

PING, FOLLOW_UP = "Ping the shell.", "Anything else?"
ANSWER, FAREWELL = "The shell answered ✓", "Nothing else."
KEEP_ALIVE_SECONDS = 0.05
D = "｜DSML｜"
REASONING = {  # by how the prompt ends
    "<think>": "{}\n</think>",
    "<think>\n": "{}\n</think>\n\n",
    "<mm:think>": "{}</mm:think>",
    "]~b]ai\n": "<mm:think>{}</mm:think>",
}


class Model:
    """Makes the calls, reports on them, and answers one more question."""

    def __init__(self, family, calls):
        self.tokenizer = tokenizer_of(family.folder)
        self.turns = []  # the conversation's requests, without side requests such as titles
        self._tool = calls[0].tool
        written = [family.write_call(family.shown(call.tool), call.arguments) for call in calls]
        self.replies = [*(f"Calling. {call}" for call in written), ANSWER, FAREWELL]

    def __call__(self, request):
        time.sleep(4 * KEEP_ALIVE_SECONDS)  # a prefill long enough for the agent to meet keep-alives
        prompt, reply = self.tokenizer.decode(request.prompt), "A title"
        if f'{{"name": "{self._tool}"' in prompt and self.replies:
            self.turns.append(request)
            reply = self.replies.pop(0)
        reasoning = next((form for ending, form in REASONING.items() if prompt.endswith(ending)), "")
        # Tokens that no tokenizer would choose: the next prompt can only extend them if they are replayed.
        return spelt_out(self.tokenizer, reasoning.format(f"Step {len(self.turns)}.") + reply)


class FailingModel(Model):
    """Its first call stops after the command, where a lenient client has all that it needs to run it."""

    def __init__(self, family, call, finish):
        super().__init__(family, [replace(call, arguments=call.arguments | {"workdir": "./a folder"})])
        self.replies = [self.replies[0].partition(" folder")[0], *[ANSWER] * 3]
        self._finish = finish

    def __call__(self, request):
        is_first = not self.turns
        tokens = super().__call__(request)
        return Unfinished(tokens, self._finish) if is_first and self.turns and self._finish != "stop" else tokens


@dataclass
class Family:
    folder: Path
    write_call: Callable[[str, dict], str]
    after_namespace: str = "__"

    def shown(self, text):
        return text.replace("__", self.after_namespace)


def in_dsml(mark, block, tool, arguments):
    parameters = "".join(
        f'<{mark}parameter name="{name}" string="true">{value}</{mark}parameter>\n' for name, value in arguments.items()
    )
    return f'\n\n<{mark}{block}>\n<{mark}invoke name="{tool}">\n{parameters}</{mark}invoke>\n</{mark}{block}>'


@pytest.fixture(scope="module", params=["V4", "V4.1", "MiniMax-M2.5", "MiniMax-M3", "Qwen3.5"])
def family(request, tmp_path_factory):
    """With DeepSeek's own tokenizers and the others' own templates where the golden data is at hand."""
    data = request.config.getoption("--shared") / "data"
    folder = tmp_path_factory.mktemp("checkpoint")
    if request.param == "V4":
        return Family(real_v4(folder, data) if data.is_dir() else small_v4(folder), partial(in_dsml, D, "tool_calls"))
    if request.param == "V4.1":
        folder = real_v41(folder, data) if data.is_dir() else small_v41(folder)
        return Family(folder, partial(in_dsml, f"{D} ", "calls"), after_namespace="::")
    chat_format = with_real_template(request.param, data) if data.is_dir() else REAL_TEMPLATES[request.param][0]
    return Family(chat_format(folder), lambda *call: chat_format.answer("", call))


@pytest.mark.parametrize("agent_type", AGENTS)
def test_each_turn_of_a_tool_loop_extends_the_last(agent_type, family, tmp_path):
    checkpoint = family.folder
    model = Model(family, agent_type.calls)
    settings = ServerSettings(api_key=KEY, keep_alive_seconds=KEEP_ALIVE_SECONDS)
    with scripted_server(checkpoint, model, vocab_size(checkpoint), settings, max_model_len=CONTEXT) as (url, engine):
        agent = agent_type(url, tmp_path)
        assert ANSWER in agent.say(PING, resume=False)
        assert FAREWELL in agent.say(FOLLOW_UP, resume=True)

    news = [*(family.shown(call.result) for call in agent.calls), FOLLOW_UP]
    decode = model.tokenizer.decode
    for (before, after), expected in zip(pairwise(model.turns), news, strict=True):
        history = before.prompt + engine.replies[before.id]
        if expected == FOLLOW_UP and before.cache_turn:  # the template strips the reasoning from there on
            history = history[: before.cache_turn]
        assert decode(after.prompt[: len(history)]) == decode(history)  # for a readable failure
        assert after.prompt[: len(history)] == history
        assert expected in decode(after.prompt[len(history) :])


@pytest.mark.parametrize("finish", ["length", "stop", "error"])
@pytest.mark.parametrize("agent_type", AGENTS)
def test_half_a_call_is_not_run(agent_type, finish, tmp_path, tmp_path_factory):
    family = Family(small_v4(tmp_path_factory.mktemp("checkpoint")), partial(in_dsml, D, "tool_calls"))
    model = FailingModel(family, agent_type.calls[0], finish)
    settings = ServerSettings(api_key=KEY, keep_alive_seconds=KEEP_ALIVE_SECONDS)
    with scripted_server(family.folder, model, vocab_size(family.folder), settings, max_model_len=CONTEXT) as (url, _):
        output = agent_type(url, tmp_path, may_fail=finish == "error").say(PING, resume=False)
    assert model.turns
    for text in (output, *(model.tokenizer.decode(turn.prompt) for turn in model.turns)):
        assert "pong" not in text.replace(COMMAND, "")
