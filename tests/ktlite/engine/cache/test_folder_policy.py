from ktlite.engine.cache import SnapshotKind
from ktlite.engine.cache.entry_file import TAG_BYTES, Label
from ktlite.engine.cache.folder_policy import StoredFile, surplus
from tests.ktlite.engine.cache.rig import keys_of

MARK, TURN, PROMPT_END, REPLY_END, INTERVAL = SnapshotKind
DAY = 86_400


def conversation(name, pages, used_at, snapshots=None):
    """Files of one byte, of which only the last page's were touched at `used_at`."""
    keys = [bytes(32), *keys_of((name, pages))]
    entries = [*((depth, None) for depth in range(1, pages + 1)), *(snapshots or {}).items()]
    labels = [Label(b"identity", depth, keys[depth - 1][:TAG_BYTES], keys[depth], kind) for depth, kind in entries]
    return [StoredFile(label, 1, used_at if label.depth == pages else 0) for label in labels]


def test_leaves_go_before_their_prefixes():
    assert [file.label.depth for file in surplus(conversation(1, 10, DAY), 7)] == [10, 9, 8]


def test_length_outweighs_an_hour_but_not_a_day():
    long = conversation(1, 800, DAY)
    later, much_later = conversation(2, 4, DAY + 3600), conversation(3, 4, 2 * DAY)
    assert set(surplus(long + later, 800)) == set(later)
    assert set(surplus(long + much_later, 800)) < set(long)


def test_superseded_snapshots_are_thinned_first():
    snapshots = {2: MARK, **dict.fromkeys(range(8, 64, 8), INTERVAL), 66: PROMPT_END, 70: REPLY_END}
    files = [file._replace(used_at=DAY) for file in conversation(1, 70, DAY, snapshots)]
    victims = surplus(files, len(files) - 4)
    assert {(file.label.depth, file.label.kind) for file in victims} == {(depth, INTERVAL) for depth in (8, 24, 40, 56)}


def test_only_the_last_turn_lasts_as_long_as_its_conversation():
    files = conversation(1, 70, DAY, {9: TURN, 21: TURN, 41: PROMPT_END, 70: PROMPT_END})
    assert {file.label.depth for file in surplus(files, len(files) - 2)} == {9, 41}
