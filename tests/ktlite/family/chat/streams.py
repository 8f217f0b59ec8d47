"""Reads a reply with its calls streamed, and holds the pieces against the reading of the whole."""

import json
from dataclasses import dataclass

import pytest

from ktlite.family.chat.call_stream import CallStream
from ktlite.family.chat.json_text import to_json
from ktlite.family.chat.reply import ReplyParser
from ktlite.server.backend import CallAbandoned, CallArguments, CallStart


@dataclass
class SentCall:
    id: str
    name: str
    arguments: str = ""
    abandoned: bool = False


def gather(events):
    calls = []
    for event in events:
        match event:
            case CallStart():
                calls.append(SentCall(event.id, event.name))
            case CallArguments():
                calls[-1].arguments += event.text
            case CallAbandoned():
                calls[-1].abandoned = True
    return calls


def sent_early(syntax, tools, pieces):
    """The arguments of each call, as far as they are sent before the reply ends."""
    stream = CallStream()
    parser = ReplyParser(syntax, tools, in_reasoning=False, stream=stream)
    for piece in pieces:
        parser.push(piece)
    return [call.arguments for call in gather(stream.take_events())]


def read_streamed(syntax, tools, pieces, cut_off):
    """The reply's text and calls."""
    stream = CallStream()
    parser = ReplyParser(syntax, tools, in_reasoning=False, stream=stream)
    text = "".join([*(parser.push(piece)[1] for piece in pieces), parser.finish(cut_off)[1]])
    for call in stream.settle(parser.calls):
        stream.deliver(call)
    sent = gather(stream.take_events())
    whole = [(call.name, to_json(call.arguments)) for call in parser.calls]
    assert [(call.name, call.arguments) for call in sent if not call.abandoned] == whole
    for call in sent:
        if call.abandoned:
            assert call.name in text, "only a call that comes back as text may be abandoned"
            with pytest.raises(json.JSONDecodeError):
                json.loads(call.arguments)
    return text, parser.calls
