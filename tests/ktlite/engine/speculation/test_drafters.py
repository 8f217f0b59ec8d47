import pytest

from ktlite.engine.scheduler.sequence import Sequence
from ktlite.engine.speculation.drafters import LookupDrafter
from ktlite.messages import Generate, Picture, Span


def sequence(tokens, **fields):
    return Sequence.of(Generate(id="a", prompt=tokens, max_tokens=10, **fields))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([7], []),
        ([1, 2, 9, 1, 2], []),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3], [4, 5, 6, 7, 8]),
        ([0, 1, 2, 3, 50, 9, 1, 2, 3, 60, 0, 1, 2, 3], [50, 9, 1, 2, 3]),  # the longest match
        ([1, 2, 3, 50, 1, 2, 3, 60, 1, 2, 3], [60, 1, 2, 3]),  # the latest of equals
    ],
)
def test_lookup_proposes_what_followed_the_match(tokens, expected):
    drafter, text = LookupDrafter(), sequence(tokens)
    assert drafter.propose([text])[0].tokens == expected
    assert drafter.may_propose(text) == bool(expected)


@pytest.mark.parametrize(("start", "expected"), [(0, [4, 5, 6, 7, 8]), (2, []), (3, []), (5, [4, 5])])
def test_lookup_stops_at_a_picture(start, expected):
    span = Span(start=start, length=3, digest=b"", picture=Picture(width=0, height=0, pixels=b""))
    assert LookupDrafter().propose([sequence([*range(1, 10), 1, 2, 3], spans=[span])])[0].tokens == expected


def test_lookup_follows_a_growing_reply_and_trusts_longer_matches_more():
    drafter, text, confidences = LookupDrafter(), sequence([*range(20), 0, 1]), []
    assert not drafter.may_propose(text)
    for token in range(2, 6):
        text.tokens.append(token)
        (proposal,) = drafter.propose([text])
        assert proposal.tokens[0] == token + 1
        confidences.append(proposal.confidences[0])
    assert confidences == sorted(set(confidences))
