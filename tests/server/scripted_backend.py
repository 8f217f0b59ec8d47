"""A backend that plays a script. Its tokens are bytes of UTF-8."""

import asyncio
import threading
from dataclasses import dataclass

from ktlite.server.backend import (
    CallArguments,
    CallStart,
    Candidate,
    ContextOverflow,
    Delta,
    Finish,
    Health,
    InvalidRequest,
    Logprobs,
    ModelInfo,
    Prefilled,
    RawPrompt,
    Stats,
    Timing,
    Usage,
)

MAX_MODEL_LEN = 131072
USAGE = Usage(prompt_tokens=100, cached_tokens=60, completion_tokens=7, reasoning_tokens=2)
PREFILLED = Prefilled(
    usage=Usage(prompt_tokens=100, cached_tokens=60, completion_tokens=0), timing=Timing(queue_s=1.5, prefill_s=0.5)
)


def think(*pieces):
    return [Delta(token=1, reasoning=piece) for piece in pieces]


def say(*pieces):
    return [Delta(token=2, text=piece) for piece in pieces]


def call(call_id, name, *pieces):
    return [Delta(token=3), CallStart(call_id, name), *map(CallArguments, pieces)]


def finish(reason="stop", stop_string=None):
    return [Finish(reason=reason, usage=USAGE, stop_string=stop_string)]


def scored(piece, logprob, *top):
    return Logprobs(Candidate(piece, logprob), tuple(Candidate(*candidate) for candidate in top))


ANSWER = [*think("Hm", "m."), *say("", "Par", "is ✓", ""), *finish()]
TWO_CALLS = [
    *think("Look."),
    *say("Checking."),
    *call("call_a", "weather", '{"city": ', '"Paris"}'),
    *call("call_b", "weather", '{"city": "Rome"}'),
    *finish("tool_calls"),
]
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class ScriptedBackend:
    """A script holds events, errors to raise, and `threading.Event`s to wait for."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.script = ANSWER
        self.state = Health("ready")
        self.statistics = Stats()
        self.requests = []
        self.seeds = {}
        self.played = 0
        self.open_streams = 0

    @property
    def prompt(self):
        return self.requests[-1].prompt

    def model(self):
        return ModelInfo(name="tiny", root="org/tiny", max_model_len=MAX_MODEL_LEN)

    def health(self):
        return self.state

    def stats(self):
        return self.statistics

    async def prepare(self, request):
        self.requests.append(request)
        if (length := len(await self.tokenize(request.prompt))) >= MAX_MODEL_LEN:
            raise ContextOverflow(length, MAX_MODEL_LEN)
        return Playback(self, starts_in_reasoning=getattr(request.prompt, "thinking", False) is not False)

    async def tokenize(self, prompt):
        if not isinstance(prompt, RawPrompt):
            return list("".join(message.content for message in prompt.messages).encode())
        if isinstance(prompt.content, str):
            return [0] * prompt.add_special_tokens + list(prompt.content.encode())
        return prompt.content

    async def detokenize(self, tokens):
        if any(token > 255 for token in tokens):
            raise InvalidRequest("a token id is outside the vocabulary", "tokens")
        return bytes(tokens).decode(errors="replace")


@dataclass
class Playback:
    backend: ScriptedBackend
    starts_in_reasoning: bool
    prompt_tokens: int = USAGE.prompt_tokens

    async def generate(self, request_id, seed):
        backend = self.backend
        backend.seeds[request_id] = seed
        backend.open_streams += 1
        is_prefilled = False
        try:
            for step in backend.script:
                await asyncio.sleep(0)
                if isinstance(step, Exception):
                    raise step
                if isinstance(step, threading.Event):
                    while not step.is_set():
                        await asyncio.sleep(0.002)
                else:
                    if not is_prefilled:
                        is_prefilled = True
                        yield PREFILLED
                    backend.played += 1
                    yield step
        finally:
            backend.open_streams -= 1
