"""Bodies of /tokenize and /detokenize."""

from typing import Annotated

from msgspec import Struct

from ktlite.server.backend import InvalidRequest, Prompt, RawPrompt
from ktlite.server.dialects.chat_request import ChatMessage, ChatOptions
from ktlite.server.dialects.fields import SOME_MESSAGES, TokenId


class TokenizeBody(ChatOptions, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Annotated[list[ChatMessage], SOME_MESSAGES] | None = None

    def to_prompt(self) -> Prompt:
        if self.messages is not None and self.prompt is None:
            return self.conversation(self.messages)
        if self.prompt is not None and self.messages is None:
            return RawPrompt(self.prompt, self.add_special_tokens is not False)
        raise InvalidRequest("send either `prompt` or `messages`", "prompt")


class DetokenizeBody(Struct):
    tokens: list[TokenId]
