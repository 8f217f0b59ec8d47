"""OpenAI's Completions API."""

import codecs
from dataclasses import dataclass, field
from typing import cast

from ktlite.server.backend import Delta, Echo, Finish, InvalidRequest, Logprobs, RawPrompt
from ktlite.server.defaults import RequestDefaults
from ktlite.server.dialects.choices import ChoiceOptions, ChoicesReply
from ktlite.server.dialects.fields import Count, Limit, TokenId, TopCount, refuse
from ktlite.server.dialects.reply import Json, finite_logprob, spelling
from ktlite.server.generation import GenerationJob
from ktlite.server.limits import MAX_CHOICES

_DEFAULTS = RequestDefaults(max_tokens=16)


class CompletionBody(ChoiceOptions, kw_only=True):
    prompt: str | list[TokenId | str | list[TokenId]]
    max_tokens: Count | None = None
    logprobs: TopCount | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    best_of: Limit | None = None
    suffix: str | None = None

    def job(self) -> GenerationJob:
        refuse(self, suffix="put the model's fill-in-the-middle tokens in `prompt`")
        if self.thinking_choice().budget:
            raise InvalidRequest("a thinking budget needs a chat format: use /v1/chat/completions", "thinking_budget")
        if self.best_of not in (None, 1, self.n):
            refuse(self, best_of="ask for `n` choices with `logprobs`, and pick one")
        json_format = self.json_format()
        add_special_tokens = self.add_special_tokens is not False
        prompts = [RawPrompt(content, add_special_tokens, json_format) for content in self._contents()]
        return self.to_job(
            "completions",
            prompts,
            self.max_tokens,
            n=self.n,
            logprobs=self.logprobs,
            echo=bool(self.echo),
            defaults=_DEFAULTS,
        )

    def _contents(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str) or (kinds := set(map(type, self.prompt))) <= {int}:
            return [cast(str | list[int], self.prompt)]
        if int in kinds:
            raise InvalidRequest("`prompt` mixes token ids with whole prompts", "prompt")
        if len(self.prompt) > MAX_CHOICES:
            raise InvalidRequest(f"`prompt` holds more than {MAX_CHOICES} prompts", "prompt")
        return cast(list[str | list[int]], self.prompt)


@dataclass
class CompletionChoice:
    text: list[str] = field(default_factory=list)
    logprobs: list[tuple[int, Logprobs]] = field(default_factory=list)  # each with its offset in characters
    offset: int = 0
    utf8: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))
    texts_sent: int = 0
    logprobs_sent: int = 0

    def add(self, text: str, logprobs: tuple[Logprobs, ...], silent: bool = False) -> None:
        """Offsets follow the tokens' bytes, because text may be held back. A character's tokens share its offset."""
        self.text.append(text)
        for entry in logprobs:
            self.logprobs.append((self.offset, entry))
            if not silent:
                self.offset += len(self.utf8.decode(entry.chosen.piece))

    def take_unsent(self) -> Json:
        fields = _choice_fields(self.text[self.texts_sent :], self.logprobs[self.logprobs_sent :])
        self.texts_sent = len(self.text)
        self.logprobs_sent = len(self.logprobs)
        return fields


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"
    whole_object = "text_completion"

    def __init__(self, body: CompletionBody, model: str) -> None:
        super().__init__(body.job(), body, model)
        self._choices = [CompletionChoice() for _ in range(self.job.choices)]

    def on_echo(self, choice: int, echo: Echo) -> None:
        self._choices[choice].add(echo.text, echo.logprobs)  # goes out with the first token

    def on_delta(self, choice: int, delta: Delta) -> None:
        state = self._choices[choice]
        state.add(delta.text, () if delta.logprobs is None else (delta.logprobs,), delta.kind == "silent")
        self.send_choice(choice, state.take_unsent(), delta)

    def on_finish(self, choice: int, finish: Finish) -> None:
        self.send_choice(choice, self._choices[choice].take_unsent() | {"finish_reason": finish.reason}, finish)

    def whole_choice(self, index: int) -> Json:
        return _choice_fields(self._choices[index].text, self._choices[index].logprobs)


def _choice_fields(text: list[str], logprobs: list[tuple[int, Logprobs]]) -> Json:
    if not logprobs:
        return {"text": "".join(text), "logprobs": None}
    columns = {
        "tokens": [spelling(entry.chosen) for _, entry in logprobs],
        "token_logprobs": [finite_logprob(entry.chosen) for _, entry in logprobs],
        "top_logprobs": [_alternatives(entry) for _, entry in logprobs],
        "text_offset": [offset for offset, _ in logprobs],
    }
    return {"text": "".join(text), "logprobs": columns}


def _alternatives(entry: Logprobs) -> Json | None:
    """The chosen token is always among them, as in OpenAI's replies."""
    if entry.chosen.logprob is None:
        return None
    alternatives: Json = {}
    for candidate in (*entry.top, entry.chosen):
        alternatives.setdefault(spelling(candidate), finite_logprob(candidate))
    return alternatives
