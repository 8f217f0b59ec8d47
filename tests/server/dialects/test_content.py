from base64 import b64encode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktlite.server.dialects.content import omission, text_of

TEXT = "Grüße, 2 < 3"
BLOCKS = [{"type": "text", "text": TEXT}]
ENCODED = b64encode(TEXT.encode()).decode()
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": TEXT}}


@pytest.mark.parametrize(
    ("part", "heading"),
    [
        ({"type": "encrypted_content", "encrypted_content": TEXT}, ""),
        (DOCUMENT | {"title": "T", "context": "C"}, "title: T\ncontext: C"),
        ({"type": "document", "source": {"type": "content", "content": BLOCKS}, "title": "T"}, "title: T"),
        ({"type": "document", "source": {"type": "base64", "media_type": "text/csv", "data": ENCODED}}, ""),
        ({"type": "search_result", "source": "S", "title": "T", "content": BLOCKS}, "title: T\nsource: S"),
        ({"type": "web_fetch_result", "url": "U", "content": DOCUMENT}, "url: U"),
        ({"type": "code_execution_result", "stdout": TEXT, "return_code": 0, "content": []}, "return_code: 0"),
        ({"type": "compaction", "content": TEXT, "encrypted_content": "opaque"}, ""),
        ({"type": "resource", "resource": {"uri": "U", "text": TEXT}}, "uri: U"),
        ({"type": "input_file", "filename": "F", "file_data": f"data:text/plain;base64,{ENCODED}"}, "filename: F"),
        ({"type": "input_file", "file_url": "data:,Gr%C3%BC%C3%9Fe, 2 < 3"}, ""),
        ({"type": "file", "file": {"filename": "a.rs", "file_data": ENCODED}}, "filename: a.rs"),
    ],
)
def test_text_is_shown_after_its_title_and_origin(part, heading):
    assert text_of([part]) == f"{heading}\n\n{TEXT}".lstrip()


@pytest.mark.parametrize(
    "part",
    [
        {"type": "encrypted_content", "encrypted_content": "gAAAAAbc"},
        {"type": "image", "source": {"type": "base64", "data": ENCODED}},
        {"type": "input_file", "file_data": b64encode(b"%PDF-1.7").decode()},
        {"type": "input_file", "file_data": b64encode(b"PK\x03\x04\xff").decode()},
        {"type": "input_file", "file_url": "https://example.org/a.txt"},
        {"type": "file", "file": {"file_id": "f"}},
        {"type": "document", "source": {"type": "file", "file_id": "f"}},
    ],
)
def test_a_note_stands_for_what_is_not_text(part):
    assert text_of([part]) == omission(part["type"])


KEYS = st.sampled_from(["type", "text", "content", "source", "file", "data", "file_data", "title", "json"])
LEAVES = st.sampled_from([None, True, 1, 0.5, "", "é", "text", "document", "encrypted_content", "data:;base64,é"])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8))
def test_any_json_has_a_text(content):
    assert isinstance(text_of(content), str)
