from hypothesis import given, settings
from hypothesis import strategies as st

from ktlite.family.chat.scanner import Scanner


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.text("abc", min_size=1, max_size=4), max_size=3), st.lists(st.text("abc", max_size=4)))
def test_any_pieces_give_the_text_before_the_needle_that_ends_first(needles, pieces):
    text = "".join(pieces)
    spans = ((start, end) for end in range(len(text) + 1) for start in range(end) if text[start:end] in needles)
    start, end = next(spans, (len(text), len(text)))
    scanner, released = Scanner(needles), ""
    for piece in pieces:
        released += scanner.push(piece)
        if scanner.found:
            break
    assert scanner.found == (text[start:end] or None)
    assert (released if scanner.found else released + scanner.flush()) == text[:start]


def test_only_a_possible_beginning_is_held():
    scanner = Scanner(["STOP", "\n\n"])
    assert [scanner.push(piece) for piece in ["a ST", "A", "\n", "b"]] == ["a ", "STA", "", "\nb"]
