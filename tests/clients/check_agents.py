"""Each agent runs a tool loop against the real server and V4's chat format. Only the model's tokens are scripted."""

import time
from itertools import pairwise

import pytest

from ktlite.server import ServerSettings
from tests.clients.agents import AGENTS, CONTEXT, KEY
from tests.ktlite.family.chat.checkpoints import real_v4, small_v4, spelt_out, tokenizer_of, vocab_size
from tests.ktlite.frontend.scripted_engine import scripted_server

PING, FOLLOW_UP = "Ping the shell.", "Anything else?"
ANSWER, FAREWELL = "The shell answered ✓", "Nothing else."
KEEP_ALIVE_SECONDS = 0.05


class Model:
    """Makes the calls, reports on them, and answers one more question."""

    def __init__(self, folder, calls):
        self.tokenizer = tokenizer_of(folder)
        self.turns = []  # the conversation's requests, without side requests such as titles
        self._tool = calls[0].tool
        self._replies = [*map(in_dsml, calls), ANSWER, FAREWELL]

    def __call__(self, request):
        time.sleep(4 * KEEP_ALIVE_SECONDS)  # a prefill long enough for the agent to meet keep-alives
        prompt, reply = self.tokenizer.decode(request.prompt), "A title"
        if f'{{"name": "{self._tool}"' in prompt and self._replies:
            self.turns.append(request)
            reply = self._replies.pop(0)
        reasoning = f"Step {len(self.turns)}.\n</think>" if prompt.endswith("<think>") else ""
        # Tokens that no tokenizer would choose: the next prompt can only extend them if they are replayed.
        return spelt_out(self.tokenizer, reasoning + reply)


def in_dsml(call):
    parameters = "".join(
        f'<｜DSML｜parameter name="{name}" string="true">{value}</｜DSML｜parameter>\n'
        for name, value in call.arguments.items()
    )
    invoke = f'<｜DSML｜invoke name="{call.tool}">\n{parameters}</｜DSML｜invoke>'
    return f"Calling. \n\n<｜DSML｜tool_calls>\n{invoke}\n</｜DSML｜tool_calls>"


@pytest.fixture(scope="module")
def checkpoint(request, tmp_path_factory):
    """With V4's own tokenizer where the golden data is at hand."""
    data, folder = request.config.getoption("--shared") / "data", tmp_path_factory.mktemp("checkpoint")
    return real_v4(folder, data) if data.is_dir() else small_v4(folder)


@pytest.mark.parametrize("agent_type", AGENTS)
def test_each_turn_of_a_tool_loop_extends_the_last(agent_type, checkpoint, tmp_path):
    model = Model(checkpoint, agent_type.calls)
    settings = ServerSettings(api_key=KEY, keep_alive_seconds=KEEP_ALIVE_SECONDS)
    with scripted_server(checkpoint, model, vocab_size(checkpoint), settings, max_model_len=CONTEXT) as (url, engine):
        agent = agent_type(url, tmp_path)
        assert ANSWER in agent.say(PING, resume=False)
        assert FAREWELL in agent.say(FOLLOW_UP, resume=True)

    news = [*(call.result for call in agent.calls), FOLLOW_UP]
    decode = model.tokenizer.decode
    for (before, after), expected in zip(pairwise(model.turns), news, strict=True):
        history = before.prompt + engine.replies[before.id]
        assert decode(after.prompt[: len(history)]) == decode(history)  # for a readable failure
        assert after.prompt[: len(history)] == history
        assert expected in decode(after.prompt[len(history) :])
