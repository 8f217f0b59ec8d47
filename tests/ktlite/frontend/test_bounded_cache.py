from ktlite.frontend.bounded_cache import BoundedCache


def test_the_least_recently_used_entries_make_room():
    cache = BoundedCache(max_bytes=35_000)
    for key in "abc":
        cache.add(key, key.upper(), 10_000)
    cache.get("a")
    cache.add("d", "D", 10_000)
    cache.add("d", "another", 10_000)
    assert [cache.get(key) for key in "abcd"] == ["A", None, "C", "D"]
