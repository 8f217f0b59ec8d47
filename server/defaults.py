"""What a request gets where it says nothing: the server's choice, then its API's, and only then the model's."""

from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from ktlite.server.backend import Conversation, Effort, GenerationRequest, Prompt, Sampling

Settings = TypeVar("Settings", bound=Struct)


class RequestDefaults(Struct, frozen=True, kw_only=True):
    """None leaves a setting open."""

    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    thinking: bool | None = None
    reasoning_budget: int | None = None  # goes with `thinking`
    effort: Effort | None = None

    def fill(self, request: GenerationRequest) -> GenerationRequest:
        sampling = _filled(request.sampling, **asdict(self.sampling))
        request = replace(request, prompt=self.fill_prompt(request.prompt), sampling=sampling)
        if self.max_tokens is None:
            return request
        return _filled(request, max_tokens=max(self.max_tokens, request.min_tokens))  # a default is no limit

    def fill_prompt(self, prompt: Prompt) -> Prompt:
        if not isinstance(prompt, Conversation):
            return prompt
        if prompt.thinking is None and not prompt.continue_reasoning:
            prompt = _filled(prompt, thinking=self.thinking, reasoning_budget=self.reasoning_budget)
        return _filled(prompt, effort=self.effort)


def _filled(asked: Settings, **defaults: object) -> Settings:
    return replace(asked, **{name: value for name, value in defaults.items() if getattr(asked, name) is None})
