"""The expected figures are V4-Flash's, which docs/benchmarking.md lists with their sources."""

from collections import OrderedDict

import numpy as np
import pytest

from ktlite.tools.synthetic import routing

SHARES = (0.05, 0.1, 0.25, 0.5)


def generated(habits):
    return routing.generate(habits, 4, 256, 6, np.random.default_rng(0))


def as_mask(trace):
    used = np.zeros((*trace.shape[:2], 256), bool)
    np.put_along_axis(used, trace, True, axis=2)
    return used


def visits_of_the_top(used):
    visits = np.sort(used.sum(0), axis=None)[::-1]
    return [100 * visits[: int(share * len(visits))].sum() / visits.sum() for share in SHARES]


def reuse(used, lag):
    return 100 * (used[lag:] & used[:-lag]).sum() / used[lag:].sum()


def distinct(used, window):
    return used[: len(used) // window * window].reshape(-1, window, *used.shape[1:]).any(1).sum(-1).mean()


def lru_hits(trace, share):
    resident, hits = OrderedDict(), 0
    for chosen in (trace + 256 * np.arange(trace.shape[1])[:, None]).reshape(-1, 6).tolist():
        hits += sum(expert in resident for expert in chosen)
        for expert in chosen:
            resident[expert] = resident.pop(expert, None)
        while len(resident) > share * 256 * trace.shape[1]:
            resident.popitem(last=False)
    return 100 * hits / trace.size


def test_learned_layers_have_the_recorded_skew_and_reuse():
    used = as_mask(trace := generated(routing.LEARNED))
    assert (used.sum(2) == 6).all()
    assert visits_of_the_top(used) == pytest.approx([31.3, 44.1, 66.9, 87.3], abs=3.5)
    assert [reuse(used, lag) for lag in (1, 2, 8, 32)] == pytest.approx([36, 30, 23, 20], abs=3.5)
    windows = [distinct(used, window) for window in (2, 4, 6, 16, 64, 256)]
    assert windows == pytest.approx([9.9, 16.1, 21.5, 41, 87, 144], rel=0.05)
    assert [lru_hits(trace, share) for share in SHARES] == pytest.approx([47.1, 62.2, 82.9, 95.0], abs=1.5)


def test_hash_layers_have_little_skew_and_no_reuse():
    used = as_mask(generated(routing.HASHED))
    assert visits_of_the_top(used) == pytest.approx([9.9, 17.9, 38.0, 63.8], abs=1.5)
    assert reuse(used, 1) == pytest.approx(2.4, abs=0.5)
    assert distinct(used, 70) == pytest.approx(192, rel=0.05)
