from ktlite.engine.cache import PrefixKeys


def digests(tokens, salt=""):
    keys = PrefixKeys(salt)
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


def test_salts_share_no_key():
    salts = ["", "a", "b", "\ud800"]
    assert len({key for salt in salts for key in digests([7] * 256, salt)}) == 2 * len(salts)
