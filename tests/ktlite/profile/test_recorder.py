import itertools
from types import SimpleNamespace

from tests.ktlite.engine.harness import running


def test_time_is_booked_only_while_a_reply_is_under_way(granite_folder, monkeypatch):
    """Each step of the engine takes one second."""
    monkeypatch.setattr("ktlite.profile.recorder.time", SimpleNamespace(perf_counter=itertools.count().__next__))
    with running(granite_folder) as harness:
        harness.generate([5, 6, 7], 6)
        alone = harness.engine.take_steps()
        assert (alone.widths, alone.tokens, alone.waiting_seconds) == ([1] * 5, 5, 0)
        assert alone.decode_seconds == 5 + 1  # the last step only reads the one before it
        assert harness.engine.take_steps() is None

        first = harness.add([8, 9], 12)
        harness.run(until=lambda: len(harness.tokens(first)) > 2)
        harness.generate([10, 11], 3)
        together = harness.engine.take_steps()
        assert together.waiting_seconds > 0 and together.tokens == 5 + 11 + 2 == 5 + sum(together.widths)
