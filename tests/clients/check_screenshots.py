"""An agent's tool returns a screenshot, and it reaches the model. Only the model's tokens are scripted."""

import numpy as np
import pytest
from PIL import Image

from ktlite.server import ServerSettings
from tests.clients.agents import CONTEXT, KEY, ClaudeCode, Codex, Opencode
from tests.ktlite.family.chat.checkpoints import spelt_out, tokenizer_of, vocab_size
from tests.ktlite.family.chat.formats import QWEN
from tests.ktlite.frontend.images import pixels_of, seeing_qwen
from tests.ktlite.frontend.scripted_engine import scripted_server

ANSWER = "Red, then blue."


@pytest.mark.parametrize(
    ("agent_type", "tool", "parameter"),
    [(ClaudeCode, "Read", "file_path"), (Codex, "view_image", "path"), (Opencode, "read", "filePath")],
)
def test_a_screenshot_in_a_tool_result_reaches_the_model(agent_type, tool, parameter, tmp_path):
    checkpoint = seeing_qwen(tmp_path / "checkpoint")
    tokenizer = tokenizer_of(checkpoint)
    screenshot = Image.new("RGB", (1280, 640), "red")
    screenshot.paste("blue", (640, 0, 1280, 640))
    (tmp_path / "scratch").mkdir()
    screenshot.save(file := tmp_path / "scratch/screen.png")
    replies = [QWEN.answer("Looking.", (tool, {parameter: str(file)})), ANSWER]
    turns = []  # without side requests such as titles

    def model(request):
        prompt = tokenizer.decode(request.prompt)
        reply = "A title"
        if f'{{"name": "{tool}"' in prompt and replies:
            turns.append(request)
            reply = replies.pop(0)
        return spelt_out(tokenizer, ("Hm.\n</think>\n\n" if prompt.endswith("<think>\n") else "") + reply)

    options = {"settings": ServerSettings(api_key=KEY), "max_model_len": CONTEXT, "can_see": True}
    with scripted_server(checkpoint, model, vocab_size(checkpoint), **options) as (url, engine):
        assert ANSWER in agent_type(url, tmp_path).say("What is on the screen?", resume=False)

    before, after = turns
    history = before.prompt + engine.replies[before.id]
    assert after.prompt[: len(history)] == history
    (span,) = after.spans
    assert "<tool_response>" in tokenizer.decode(after.prompt[len(history) : span.start])
    assert np.abs(pixels_of(span).astype(int) - np.asarray(screenshot)).mean() < 2  # an agent may recompress it
