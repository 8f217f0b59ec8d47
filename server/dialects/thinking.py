"""The fields that say whether and how long the model thinks, in all their usual spellings."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ktlite.server.backend import Effort, EffortLevel
from ktlite.server.dialects.fields import first_given
from ktlite.server.dialects.formats import FormatOptions
from ktlite.server.limits import MAX_INTEGER

EffortName = Literal["none", "disabled", "off", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"]
AskedEffort = EffortName | Annotated[int, Meta(ge=1, le=100)]
Budget = Annotated[int, Meta(ge=-1, le=MAX_INTEGER)]  # of reasoning tokens; -1 is no limit

NO_EFFORT = ("none", "disabled", "off")
LEVELS: dict[str | None, EffortLevel] = {
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "max",
    "ultra": "max",
}
# With "between_tools" a model only writes notes between its calls, which any model does without thinking.
_TYPES: dict[str | None, bool] = {"enabled": True, "disabled": False, "between_tools": False}
_MODES: dict[str | None, bool] = {"thinking": True, "chat": False, "enabled": True, "disabled": False}


class Thinking(Struct):
    """Anthropic's and DeepSeek's."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"] | None = None
    budget_tokens: Budget | None = None


class Reasoning(Struct):
    """OpenAI's, with OpenRouter's additions."""

    effort: AskedEffort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None


class TemplateOptions(Struct):
    thinking: bool | None = None
    enable_thinking: bool | None = None
    thinking_mode: Literal["thinking", "chat", "enabled", "disabled", "adaptive"] | None = None
    preserve_thinking: bool | None = None
    reasoning_effort: AskedEffort | None = None
    thinking_budget: Budget | None = None


class ThinkingChoice(Struct, frozen=True):
    """None leaves it to the model."""

    enabled: bool | None
    effort: Effort | None
    budget: int | None  # 0 if thinking is switched off, which also holds a model that has no such switch
    adaptive: bool
    preserve: bool | None


class ThinkingOptions(FormatOptions, kw_only=True):
    thinking: bool | Thinking | None = None
    enable_thinking: bool | None = None
    think: bool | EffortName | None = None  # Ollama
    reasoning: bool | Reasoning | None = None
    reasoning_effort: AskedEffort | None = None
    preserve_thinking: bool | None = None
    thinking_budget: Budget | None = None
    chat_template_kwargs: TemplateOptions | None = None

    def thinking_choice(self, own_effort: AskedEffort | None = None) -> ThinkingChoice:
        """A switch outranks what an effort implies. `own_effort` is the dialect's, and outranks the other efforts."""
        template = self.chat_template_kwargs or TemplateOptions()
        thinking = self.thinking if isinstance(self.thinking, Thinking) else Thinking()
        reasoning = self.reasoning if isinstance(self.reasoning, Reasoning) else Reasoning()
        think_at = self.think if isinstance(self.think, str) else None
        effort = own_effort or self.reasoning_effort or reasoning.effort or template.reasoning_effort or think_at
        budget = first_given(
            thinking.budget_tokens, self.thinking_budget, reasoning.max_tokens, template.thinking_budget
        )
        if budget == -1:
            budget = None
        switches = (
            template.thinking,
            template.enable_thinking,
            _MODES.get(template.thinking_mode),
            _TYPES.get(thinking.type),
            self.thinking,
            self.enable_thinking,
            self.think,
            self.reasoning,
            reasoning.enabled,
        )
        enabled = next((switch for switch in switches if isinstance(switch, bool)), None)
        adaptive = enabled is None and "adaptive" in (thinking.type, template.thinking_mode)
        if budget == 0 or (enabled is None and effort in NO_EFFORT):
            enabled = False
        elif enabled is None and (effort or budget or adaptive):
            enabled = True
        return ThinkingChoice(
            enabled=enabled,
            effort=effort if isinstance(effort, int) else LEVELS.get(effort),
            budget=0 if enabled is False else budget,
            adaptive=adaptive,
            preserve=first_given(template.preserve_thinking, self.preserve_thinking),
        )
