import json
import os
import re

import pytest
from msgspec.structs import replace

from ktlite.messages import FirstProfile
from ktlite.profile.files import earlier_usage, read_profile, write_profile
from ktlite.profile.format import ProfileError, encode
from ktlite.profile.keeper import Keeper
from tests.ktlite.profile.made_up import SHAPE, blank, recorded, routing, steps_of

GOOD = encode(recorded())
REFUSED = {
    "cut short": (GOOD[:500], "is damaged"),
    "not text": (bytes(range(256)), "is damaged"),
    "other JSON": (b'{"version": 1}', "not a ktlite profile"),
    "wrong sizes": (GOOD.replace(b'"experts":16', b'"experts":17'), "do not fit"),
    "negative": (GOOD.replace(b'"tokens":300', b'"tokens":-300'), "is damaged"),
    "newer": (json.dumps({"format": "ktlite-profile", "version": 2}).encode(), "version 2.*Upgrade"),
    "another model": (encode(blank(replace(SHAPE, experts=8))), "another model: .* of 8 experts.* of 16 experts"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my profile.json"


def test_a_private_file_that_reads_back(path):
    assert earlier_usage(path, SHAPE).tokens == 0 and not path.exists()
    path.touch()
    write_profile(path, recorded())
    assert read_profile(path) == recorded() and earlier_usage(path, SHAPE).tokens == 300
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_is_not_ours_is_named_and_kept(path, case):
    data, reason = REFUSED[case]
    path.write_bytes(data)
    for use in (lambda: earlier_usage(path, SHAPE), lambda: write_profile(path, blank())):
        with pytest.raises(ProfileError, match=f"{re.escape(str(path))}.*{reason}.*left as it is"):
            use()
    assert path.read_bytes() == data


def test_places_that_cannot_hold_one(path):
    with pytest.raises(ProfileError, match="not a folder that may be written to"):
        earlier_usage(path / "below", SHAPE)
    os.mkfifo(path)
    with pytest.raises(ProfileError, match="not a regular file"):
        earlier_usage(path, SHAPE)


def test_a_full_disk_leaves_the_old_file_and_one_warning(path, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(GOOD)
    monkeypatch.setattr(os, "fsync", full)
    keeper = Keeper(FirstProfile(encode(blank()), str(path)))
    keeper.add(steps_of(routing(40)))
    keeper.save_if_due()
    keeper.close()
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == GOOD
    assert caplog.text.count("No space left") == 1


def test_an_idle_run_keeps_the_last_runs_figures(path):
    path.write_bytes(GOOD)
    keeper = Keeper(FirstProfile(encode(blank()), str(path)))
    keeper.save_if_due()
    keeper.close()
    assert path.read_bytes() == GOOD


def test_it_is_saved_while_serving_and_again_at_the_end(path):
    keeper = Keeper(FirstProfile(encode(blank()), str(path)))
    for _ in range(2):
        keeper.add(steps_of(routing(40)))
        keeper.save_if_due()
        keeper.profile().result()
        assert read_profile(path).run.routed == 40
    keeper.close()
    assert read_profile(path).run.routed == read_profile(path).run.what_if.routed == 80


def test_a_profile_from_before_size_classes_opens_whole(tmp_path):
    profile = recorded()
    stored = json.loads(encode(profile))
    del stored["setup"]["size_classes"]
    (tmp_path / "profile").write_text(json.dumps(stored))
    opened = read_profile(tmp_path / "profile")
    assert (opened.usage, opened.run) == (profile.usage, profile.run)
    assert earlier_usage(tmp_path / "profile", SHAPE) == profile.usage


def test_a_profile_from_before_the_drive_opens_whole(tmp_path):
    profile = recorded()
    newer = {"on_disk", "ram_experts", "disk_seconds", "disk_hits", "disk_share", "more_ram"}
    stored = json.loads(encode(profile), object_hook=lambda table: {key: table[key] for key in table.keys() - newer})
    (tmp_path / "profile").write_text(json.dumps(stored))
    assert read_profile(tmp_path / "profile") == profile
