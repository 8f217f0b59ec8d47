"""What `LLM` returns."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]  # in OpenAI's form
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    cached_tokens: int  # part of `prompt_tokens`
    tokens: list[int] = field(repr=False)  # all that were sampled, the stop token too
    logprobs: list[float] = field(repr=False)  # of each of `tokens`, if asked for

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to a conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}


@dataclass(frozen=True)
class CallPiece:
    """More of a tool call's arguments. The call is whole only if the reply's `tool_calls` list its id."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Piece:
    """What one token adds to a streamed reply, which may be nothing. `reasoning` comes before `text`."""

    text: str = ""
    reasoning: str = ""
    reply: Reply | None = None  # the whole of it, on the last piece
    finish_reason: str | None = None  # likewise
    tool_call: CallPiece | None = None  # on a piece of its own, after the token's
