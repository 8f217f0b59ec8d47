"""DeepSeek-V4's chat format."""

from collections.abc import Mapping
from typing import Any

from deepseek_recipe import DeepseekV4Encoding

from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import RELEASE_KEY
from ktlite.family.chat.chat_format import ChatFormat, Recommended, Segment, effort_level, shown_arguments
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.models.deepseek import dsml
from ktlite.models.deepseek.chat import DeepSeekChat
from ktlite.models.deepseek.chat_head import HeadEffort, write_head
from ktlite.server.backend import Conversation, EffortLevel, Message, ToolCall

RECOMMENDED = Recommended()
TAGS = dsml.tag_format("tool_calls")

_EFFORTS: dict[EffortLevel, HeadEffort] = {"low": "low", "medium": "high", "high": "high", "max": "max"}
# The first release has a text for its highest effort only, which later releases use for "high".
_FIRST_RELEASE_EFFORTS: dict[EffortLevel, HeadEffort] = {"low": "low", "medium": "low", "high": "low", "max": "high"}


def chat_format(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ChatFormat:
    has_dspark = any(key.startswith("dspark_") for key in checkpoint.config)
    release = checkpoint.config.get(RELEASE_KEY, "0731" if has_dspark else "first")
    return V4Chat(tokenizer, first_release=release == "first")


class V4Chat(DeepSeekChat):
    """Its default effort is low. It has no token for system messages."""

    roles_that_strip_reasoning = ("user", "tool")

    def __init__(self, tokenizer: Tokenizer, first_release: bool) -> None:
        super().__init__(tokenizer, TAGS)
        self._efforts = _FIRST_RELEASE_EFFORTS if first_release else _EFFORTS

    def _head(self, conversation: Conversation, system: list[str]) -> list[Segment]:
        effort = self._efforts[effort_level(conversation.effort or "low")]
        return write_head(DeepseekV4Encoding(), conversation, "\n\n".join(system), effort, self._ids)

    def _open_system(self, previous: Message) -> Segment:
        return "" if previous.role == "assistant" else "\n\n"

    def _shown_call(self, call: ToolCall) -> tuple[str, Mapping[str, Any]]:
        return call.name, shown_arguments(call, decode_twice=False)
