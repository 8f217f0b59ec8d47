"""What every generating route takes, including the extensions that other open servers made usual."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from ktlite.server import limits
from ktlite.server.backend import GenerationRequest, Prompt, Sampling
from ktlite.server.defaults import RequestDefaults
from ktlite.server.dialects.fields import Count, StopString, StopStrings, TokenId
from ktlite.server.dialects.thinking import ThinkingOptions
from ktlite.server.generation import GenerationJob

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
LogitBias = Annotated[dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=limits.MAX_LOGIT_BIASES)]


class Options(ThinkingOptions, kw_only=True):
    model: str | None = None  # any name will do
    stream: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1, le=limits.MAX_INTEGER)] | None = None  # -1 and 0 keep every token
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: LogitBias | None = None
    seed: int | None = None  # -1 is random
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    stop: StopString | StopStrings | None = None
    stop_sequences: StopStrings | None = None
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    cache_prompt: bool | None = None
    cache_salt: Annotated[str, Meta(max_length=limits.MAX_SALT_LENGTH)] | None = None

    def to_job(
        self,
        api: str,
        prompts: Iterable[Prompt],
        max_tokens: int | None,
        *,
        n: int | None = None,
        logprobs: int | None = None,
        echo: bool = False,
        defaults: RequestDefaults | None = None,
    ) -> GenerationJob:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        pattern = self.pattern()
        requests = tuple(
            GenerationRequest(
                prompt=prompt,
                sampling=self._sampling(),
                pattern=pattern,
                max_tokens=None if max_tokens is None else min(max_tokens, limits.MAX_INTEGER),
                min_tokens=min(self.min_tokens or 0, limits.MAX_INTEGER),
                stop=tuple(dict.fromkeys(filter(None, stops + (self.stop_sequences or [])))),
                stop_token_ids=tuple(self.stop_token_ids or ()),
                ignore_eos=bool(self.ignore_eos),
                logprobs=logprobs,
                echo=echo,
                stream_calls=bool(self.stream),
                cache_prompt=self.cache_prompt is not False,
                cache_salt=self.cache_salt or "",
            )
            for prompt in prompts
        )
        seed = None if self.seed == -1 else self.seed
        return GenerationJob(
            api=api,
            requests=requests,
            n=n or 1,
            seed=seed,
            stream=bool(self.stream),
            api_defaults=defaults or RequestDefaults(),
        )

    def _sampling(self) -> Sampling:
        top_k = 0 if self.top_k == -1 else self.top_k
        if self.top_p == 0:  # which leaves only the likeliest token
            top_k = 1
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p or None,
            top_k=top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias or {},
        )
