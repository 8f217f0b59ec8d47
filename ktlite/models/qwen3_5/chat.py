"""The chat format of Qwen3.5 and its successors. It thinks by default, and each call has a block of its own.

<tool_call>
<function=read_file>
<parameter=path>
a.py
</parameter>
</function>
</tool_call>
"""

from typing import Any

from msgspec import Struct

from ktlite.checkpoint import Checkpoint
from ktlite.family.chat.chat_format import ChatFormat, Recommended, effort_level
from ktlite.family.chat.images import Area, CellImages, ImageFormat, ImageMarkup, Positive, image_settings
from ktlite.family.chat.reasoning import ReasoningMarks
from ktlite.family.chat.tagged.tags import TagFormat
from ktlite.family.chat.template_chat import TemplateChat, TemplateStyle
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.server.backend import Conversation

_EFFORTS = {"low": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}  # the template refuses any other


def _switches(conversation: Conversation) -> dict[str, Any]:
    """A template passes over those that it does not know: 3.6 added the second, and 3.8 the third."""
    return {
        "enable_thinking": conversation.thinking,
        "preserve_thinking": conversation.preserve_thinking,
        "reasoning_effort": _EFFORTS[effort_level(conversation.effort)] if conversation.effort else None,
    }


STYLE = TemplateStyle(
    start_of_turn="<|im_start|>",
    end_of_turn="<|im_end|>",
    assistant="assistant",
    reasoning=ReasoningMarks(padding="\n", gap="\n\n", loose=True),
    calls=TagFormat(
        block="tool_call",
        invoke="function",
        naming="={}",
        stray_closers=("think",),
        lead="\n\n",
        padding="\n",
        block_for_each_call=True,
    ),
    other_tags=("tool_response", "tools"),
    needs_user_message=True,
    switches=_switches,
)
# Qwen's values for code. For other uses it suggests a presence penalty, which would keep a model from copying a file.
RECOMMENDED = Recommended(
    sampling={"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    without_thinking={"temperature": 0.7, "top_p": 0.8},
    stop_tokens=(STYLE.end_of_turn, "<|endoftext|>"),
)


def chat_format(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ChatFormat:
    return TemplateChat(checkpoint, tokenizer, STYLE)


class _Vision(Struct):
    patch_size: Positive = 16
    spatial_merge_size: Positive = 2


class _ImageConfig(Struct):
    image_token_id: int
    vision_config: _Vision


def image_format(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ImageFormat:
    config = image_settings(checkpoint.config, _ImageConfig, "config")
    markup = ImageMarkup(
        token=config.image_token_id,
        before=(tokenizer.control("<|vision_start|>"),),
        after=(tokenizer.control("<|vision_end|>"),),
    )
    cell = config.vision_config.patch_size * config.vision_config.spatial_merge_size
    return CellImages(markup, cell, checkpoint.preprocessor_config(), default=Area(256**2, 4096**2))
