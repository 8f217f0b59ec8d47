from ktlite.engine.cache import PrefixKeys
from ktlite.messages import Picture, Span


def digests(tokens, salt="", spans=()):
    keys = PrefixKeys(salt, spans)
    keys.extend(tokens)
    return list(keys)


def test_growing_token_by_token_gives_the_same_keys():
    tokens = list(range(400))
    keys = PrefixKeys("")
    for length in range(len(tokens) + 1):
        keys.extend(tokens[:length])
        assert len(keys) == length // 128
    assert list(keys) == digests(tokens)


def test_any_changed_token_changes_its_page_and_all_later_ones():
    tokens = list(range(384))
    original = digests(tokens)
    for position in range(len(tokens)):
        changed = digests([*tokens[:position], 1 << 20, *tokens[position + 1 :]])
        assert [a == b for a, b in zip(original, changed, strict=True)] == [page < position // 128 for page in range(3)]


def test_a_picture_changes_the_keys_from_its_first_page_on():
    def span(start, length=100, digest=b"a"):
        return Span(start=start, length=length, digest=32 * digest, picture=Picture(width=0, height=0, pixels=b""))

    variants = [[], [span(128)], [span(255)], [span(128, 99)], [span(128, digest=b"b")], [span(128), span(230)]]
    by_page = zip(*(digests([7] * 384, spans=spans) for spans in variants), strict=True)
    assert [len(set(keys)) for keys in by_page] == [1, 6, 6]


def test_text_keeps_the_keys_under_which_folders_hold_it():
    assert digests(range(256))[1].hex()[:16] == "93e020627240b59d"


def test_salts_share_no_key():
    salts = ["", "a", "b", "\ud800"]
    assert len({key for salt in salts for key in digests([7] * 256, salt)}) == 2 * len(salts)
