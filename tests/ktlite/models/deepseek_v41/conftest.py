import pytest

from ktlite.engine.speculation.policy import DraftPolicy


@pytest.fixture
def head_keeps_up(monkeypatch):
    """Also where an earlier test's wrong drafts have paused drafting."""
    monkeypatch.setattr(DraftPolicy, "expects_drafts", True)
