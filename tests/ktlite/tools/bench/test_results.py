import msgspec
import pytest

from ktlite.tools.bench.results import summarize
from ktlite.tools.bench.timing import Timed


def timed(sent, *arrivals, new_tokens=None):
    counts = {"new_tokens": new_tokens or len(arrivals), "prompt_tokens": 100, "cached_tokens": 0}
    return Timed(sent=sent, arrivals=list(arrivals), text="", **counts)


def test_figures_worked_out_by_hand():
    first = [timed(0, 1, 2, 3), timed(0, 2, 2.5, 5)]
    second = [timed(50, 53, 54, new_tokens=5), timed(50, 54, 55, 56)]  # four drafted tokens came in one chunk
    figures = summarize([first, second])
    assert msgspec.structs.astuple(figures.first_token_s) == pytest.approx((2.5, 2.5, 3.7, 3.97))
    assert (figures.per_token_ms.mean, figures.per_token_ms.p50) == ((1000 + 1500 + 250 + 1000) / 4, 1000)
    assert figures.gap_ms.p99 == pytest.approx(2410)
    assert (figures.prefill_tok_s, figures.decode_tok_s, figures.output_tok_s) == (400 / 6, 10 / 7, 14 / 11)


def test_one_token_has_no_decode():
    figures = summarize([[timed(0, 2)]])
    assert (figures.per_token_ms, figures.gap_ms, figures.decode_tok_s, figures.output_tok_s) == (None, None, None, 0.5)
