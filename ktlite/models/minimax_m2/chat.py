"""MiniMax-M2's chat format. It always thinks, and a user message strips the reasoning before it.

<minimax:tool_call>
<invoke name="read_file">
<parameter name="path">a.py</parameter>
</invoke>
</minimax:tool_call>
"""

from ktlite.checkpoint import Checkpoint
from ktlite.family.chat.chat_format import ChatFormat, Recommended
from ktlite.family.chat.reasoning import ReasoningMarks
from ktlite.family.chat.tagged.tags import TagFormat
from ktlite.family.chat.template_chat import TemplateChat, TemplateStyle
from ktlite.family.chat.tokenizer import Tokenizer

STYLE = TemplateStyle(
    start_of_turn="]~b]",
    end_of_turn="[e~[",
    assistant="ai",
    reasoning=ReasoningMarks(padding="\n", gap="\n\n", loose=True),
    calls=TagFormat(block="minimax:tool_call", other_blocks=("tool_call",), stray_closers=("think",), lead="\n"),
    other_tags=("response", "tool", "tools"),
)
RECOMMENDED = Recommended(sampling={"temperature": 1.0, "top_p": 0.95, "top_k": 40}, stop_tokens=(STYLE.end_of_turn,))


def chat_format(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ChatFormat:
    return TemplateChat(checkpoint, tokenizer, STYLE)
