"""JSON as prompts write it, and as replies must hold it."""

import json
from typing import Any, NoReturn

from ktlite.family.chat.tokenizer import well_formed

NOT_JSON = object()


def to_json(value: Any) -> str:
    return well_formed(json.dumps(value, ensure_ascii=False))


def from_json(text: str) -> Any:
    """`NOT_JSON` unless any client could parse the text too."""
    try:
        return json.loads(text, parse_constant=_refuse, parse_float=_finite)
    except (ValueError, RecursionError):
        return NOT_JSON


def _finite(number: str) -> float:
    value = float(number)
    return value if abs(value) != float("inf") else _refuse(number)


def _refuse(number: str) -> NoReturn:
    raise ValueError(f"{number} is not a JSON number")
