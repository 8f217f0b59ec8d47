"""Puts tool results in their calls' places.

A result is shown without its id, so its place among the turn's results says which call it answers.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from msgspec.structs import replace

from ktlite.family.chat.chat_format import Sampled
from ktlite.server.backend import Message, ToolCall

_NO_RESULT = Message(role="tool", content="[no result was returned for this call]")
_QUOTED_ARGUMENTS = 200  # characters


def in_call_order(
    messages: Sequence[Message], sampled: Mapping[int, Sampled]
) -> tuple[list[Message], dict[int, Sampled]]:
    """The messages to show, and `sampled` by their new indices. Only results move."""
    ordered: list[Message] = []
    moved: dict[int, Sampled] = {}
    latest: Sequence[ToolCall] = ()
    earlier: dict[str, ToolCall] = {}
    for from_assistant, indices in groupby(range(len(messages)), lambda index: messages[index].role == "assistant"):
        if not from_assistant:
            ordered += _arranged([messages[index] for index in indices], latest, earlier)
            continue
        for index in indices:
            if index in sampled:
                moved[len(ordered)] = sampled[index]
            ordered.append(messages[index])
            earlier.update((call.id, call) for call in latest if call.id)
            latest = messages[index].tool_calls
    return ordered, moved


def _arranged(run: list[Message], calls: Sequence[ToolCall], earlier: Mapping[str, ToolCall]) -> Iterator[Message]:
    """The messages between two of the assistant's, with other results where the client put its own."""
    given = [message for message in run if message.role == "tool"]
    shown = _by_place(given, calls, earlier)
    seen = 0
    for message in run:
        if message.role != "tool":
            yield message
            continue
        seen += 1
        yield from shown[seen - 1 :] if seen == len(given) else shown[seen - 1 : seen]


def _by_place(results: list[Message], calls: Sequence[ToolCall], earlier: Mapping[str, ToolCall]) -> list[Message]:
    """One result for each call, and then those that answer none of them, each of which says so."""
    answers, strays = _match(results, calls)
    if not strays:
        while answers and not answers[-1]:
            answers.pop()  # nothing follows that could slip into this place
    shown = [_joined(each) if each else _NO_RESULT for each in answers]
    for result in strays:
        if call := earlier.get(result.tool_call_id):
            note = f"[the result of the earlier call {call.name}({call.arguments[:_QUOTED_ARGUMENTS]})]\n"
        else:
            note = "[the result of an unknown call]\n" if calls else ""
        shown.append(replace(result, content=note + result.content))
    return shown


def _match(results: list[Message], calls: Sequence[ToolCall]) -> tuple[list[list[Message]], list[Message]]:
    """The results of each call, and the rest. Calls that share an id take its results in order."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call.id].append(place)
    answers: list[list[Message]] = [[] for _ in calls]
    strays: list[Message] = []
    for result in results:
        if waiting := places.get(result.tool_call_id):
            answers[waiting[0]].append(result)
            if len(waiting) > 1:
                waiting.popleft()
        else:
            strays.append(result)
    # Some clients send no ids. Order says as much, if there is exactly one such result for each call that is left.
    unanswered = [each for each in answers if not each]
    without_id = [result for result in strays if not result.tool_call_id]
    if len(without_id) == len(unanswered):
        for each, result in zip(unanswered, without_id, strict=True):
            each.append(result)
        strays = [result for result in strays if result.tool_call_id]
    return answers, strays


def _joined(results: list[Message]) -> Message:
    if len(results) == 1:
        return results[0]
    content = "\n\n".join(result.content for result in results)
    return replace(results[0], content=content, loaded_tools=tuple(t for each in results for t in each.loaded_tools))
