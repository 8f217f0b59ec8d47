"""MiniMax-M3's chat format. By default the model decides for each reply whether it thinks, and all reasoning is kept.

A token (§ here) stands before each tag of a call. Lists and objects are nested elements:

    §<tool_call>
    §<invoke name="read_file">§<path>a.py§</path>§<lines>§<item>3§</item>§</lines>§</invoke>
    §</tool_call>
"""

from typing import Any

from msgspec import Struct, field

from ktlite.checkpoint import Checkpoint
from ktlite.family.chat.chat_format import ChatFormat, Recommended
from ktlite.family.chat.images import Area, CellImages, ImageFormat, ImageMarkup, Positive, image_settings
from ktlite.family.chat.reasoning import ReasoningMarks
from ktlite.family.chat.tagged.tags import TagFormat
from ktlite.family.chat.template_chat import TemplateChat, TemplateStyle
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.server.backend import Conversation


def _switches(conversation: Conversation) -> dict[str, Any]:
    if conversation.thinking is False:
        return {"thinking_mode": "disabled"}
    # A budget counts from the reply's first token, so it needs a reply that is known to begin with reasoning.
    may_decide = conversation.adaptive_thinking or conversation.thinking is None
    return {"thinking_mode": "adaptive" if may_decide and conversation.reasoning_budget is None else "enabled"}


STYLE = TemplateStyle(
    start_of_turn="]~b]",
    end_of_turn="[e~[",
    assistant="ai",
    reasoning=ReasoningMarks(start="<mm:think>", end="</mm:think>", loose=True),
    calls=TagFormat(
        block="tool_call",
        other_blocks=("minimax:tool_call",),
        stray_closers=("mm:think",),
        mark="]<]minimax[>[",
        nested=True,
    ),
    other_tags=("response", "tool", "tools"),
    switches=_switches,
)
RECOMMENDED = Recommended(sampling={"temperature": 1.0, "top_p": 0.95, "top_k": 40}, stop_tokens=(STYLE.end_of_turn,))


def chat_format(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ChatFormat:
    return TemplateChat(checkpoint, tokenizer, STYLE)


class _Merging(Struct):
    spatial_merge_size: Positive = 2


class _Vision(Struct):
    patch_size: Positive = 14
    spatial_merge_size: Positive | None = None  # where transformers saves it
    img_token_compression_config: _Merging = field(default_factory=_Merging)  # and where the release has it


class _ImageConfig(Struct):
    image_token_index: int
    vision_config: _Vision


def image_format(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ImageFormat:
    config = image_settings(checkpoint.config, _ImageConfig, "config")
    markup = ImageMarkup(
        token=config.image_token_index,
        before=(tokenizer.control("]<]start of image[>["),),
        after=(tokenizer.control("]<]end of image[>["),),
    )
    vision = config.vision_config
    cell = vision.patch_size * (vision.spatial_merge_size or vision.img_token_compression_config.spatial_merge_size)
    return CellImages(markup, cell, checkpoint.preprocessor_config(), default=Area(56**2, 672**2))
