import json

import pytest

from ktlite.checkpoint import open_checkpoint
from ktlite.errors import CheckpointError
from ktlite.family.chat.chat_format import Recommended
from ktlite.frontend.defaults import Defaults


def read(folder, generation, **config):
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "config.json").write_text(json.dumps(config))
    return Defaults.read(open_checkpoint(folder), Recommended(), {})


def test_a_bad_setting_is_blamed_on_the_file_that_holds_it(tmp_path):
    with pytest.raises(CheckpointError, match=r"/config\.json has a bad setting.*eos_token_id"):
        read(tmp_path, {"top_p": 0.5}, eos_token_id="end")
    with pytest.raises(CheckpointError, match=r"/generation_config\.json has a bad setting.*top_p"):
        read(tmp_path, {"top_p": 2}, eos_token_id=1)


def test_the_end_token_may_be_in_the_text_config(tmp_path):
    assert read(tmp_path, {}, text_config={"eos_token_id": 7}).stop_tokens == [7]
    assert read(tmp_path, {}, eos_token_id=1, text_config={"eos_token_id": 7}).stop_tokens == [1]


def test_an_end_token_that_cannot_be_drawn_is_announced(tmp_path, caplog):
    assert read(tmp_path, {"eos_token_id": [1, 9]}, eos_token_id=2, vocab_size=10).stop_tokens == [1, 9]
    assert not caplog.records
    read(tmp_path, {}, eos_token_id=10, vocab_size=10)
    assert "eos_token_id 10 is outside" in caplog.text
