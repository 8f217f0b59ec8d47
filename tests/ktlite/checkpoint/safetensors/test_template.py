import json
import shutil

import pytest
from transformers import PreTrainedTokenizerFast

from ktlite.checkpoint import open_checkpoint
from ktlite.errors import CheckpointError

SETTINGS = "tokenizer_config.json"
NAMED = [{"name": "rag", "template": "C"}, {"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
TOKENS = {
    "bos_token": "w0",
    "eos_token": {"__type": "AddedToken", "content": "w1"},
    "pad_token": "w3",
    "unk_token": None,
    "image_token": "w4",
    "add_bos_token": False,
    "extra_special_tokens": {"audio_token": "w5"},
}
OLD_MAP = {"special_tokens_map.json": {"pad_token": {"content": "w6"}, "sep_token": "w7"}}

LAYOUTS = {
    "in the settings": {SETTINGS: {"chat_template": "A"}},
    "a list of named ones": {SETTINGS: {"chat_template": NAMED}},
    "a file comes first": {SETTINGS: {"chat_template": NAMED}, "chat_template.jinja": "D"},
    "named files": {"chat_template.jinja": "D", "additional_chat_templates/tool_use.jinja": "E"},
    "all named tokens": {SETTINGS: TOKENS, "chat_template.jinja": "D"},
    "unnamed tokens": {SETTINGS: {"chat_template": "A", "extra_special_tokens": ["w5"]}},
    "the old map of tokens": {SETTINGS: TOKENS | {"chat_template": "A"}} | OLD_MAP,
    "an outdated map": {SETTINGS: TOKENS | {"chat_template": "A", "added_tokens_decoder": {}}} | OLD_MAP,
}


@pytest.fixture
def write(granite_folder, tmp_path):
    def write(files):
        for name in ("config.json", "tokenizer.json"):
            shutil.copy(granite_folder / name, tmp_path)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path

    return write


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_finds_what_transformers_finds(write, layout):
    folder = write(LAYOUTS[layout])
    template = open_checkpoint(folder).chat_template()
    expected = PreTrainedTokenizerFast.from_pretrained(folder)
    assert template.source == expected.get_chat_template()
    assert (template.tool_use or template.source) == expected.get_chat_template(tools=[{}])
    assert template.tokens == expected.special_tokens_map


@pytest.mark.parametrize("settings", [{}, {"chat_template": NAMED[:1]}])
def test_without_a_default_there_is_no_template(write, settings):
    assert open_checkpoint(write({SETTINGS: settings})).chat_template() is None


def test_a_malformed_list_is_named(write):
    with pytest.raises(CheckpointError, match=f"{SETTINGS} has a bad setting in chat_template"):
        open_checkpoint(write({SETTINGS: {"chat_template": [{"name": "default"}]}})).chat_template()
