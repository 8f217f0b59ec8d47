"""Reads a call that the model wrote as JSON inside its tags, as the formats of its predecessors had it."""

from ktlite.family.chat.calls import Call
from ktlite.family.chat.json_text import from_json
from ktlite.family.chat.tagged.invokes import Invoke
from ktlite.family.chat.tagged.layout import Layout


def read_json_call(layout: Layout, index: int) -> Invoke | None:
    """After an invoke's opener come the arguments, and after a block's an object with `name` and `arguments`."""
    tag = layout.tags[index]
    if not (tag.opens("block") or tag.opens("invoke")) or not layout.prose_after[index]:
        return None
    following = layout.tags[index + 1] if index + 1 < len(layout.tags) else None
    if following and following.opens("parameter"):
        return None
    text = layout.text[tag.end : layout.start(index + 1)]
    arguments = from_json(text) if text.lstrip().startswith("{") else None
    name = tag.attributes.get("name")
    if tag.level == "block" and isinstance(arguments, dict):
        name = arguments.pop("name", None)
        arguments = _arguments(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return None
    call = Call(name, arguments, {"json_call"})
    if following is None or not following.closing:
        return Invoke(call, index + 1, layout.start(index + 1), has_closer=False)
    if following.level == "block":
        return Invoke(call, index + 1, following.start, has_closer=True)
    return Invoke(call, index + 2, following.end, has_closer=True)


def _arguments(rest: dict[str, object]) -> object:
    """From what an object holds beside the name."""
    if rest.keys() not in ({"arguments"}, {"parameters"}):
        return None if rest else {}
    (arguments,) = rest.values()
    return from_json(arguments) if isinstance(arguments, str) else arguments
