"""What the front end and the scheduler say to each other, as typed msgpack.

The front end owns text: prompts arrive here as token ids, and stop strings become an `Abort`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct, field, msgpack
from msgspec.structs import replace


class Sampling(Struct, frozen=True, kw_only=True):
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None


class ReasoningBudget(Struct, frozen=True):
    """For a reply that starts in reasoning: after `tokens` tokens without `end_token`, that one is drawn."""

    tokens: int
    end_token: int


class Picture(Struct, frozen=True, kw_only=True):
    """An image at the size at which the model's encoder takes it."""

    width: int
    height: int
    pixels: memoryview  # uint8 [height, width, RGB]


class Span(Struct, frozen=True, kw_only=True):
    """Positions of a prompt whose embeddings come from a picture. Each holds the family's image token."""

    start: int
    length: int
    digest: bytes  # SHA-256 of the picture's size and pixels, which enters the prefix key
    picture: Picture


class Generate(Struct, tag=True, kw_only=True):
    """One completion. The sender has checked that the prompt and `max_tokens` fit the context."""

    id: str
    prompt: list[int]
    spans: list[Span] = []  # in order, and only for a model that can see
    max_tokens: int  # 0 only scores the prompt
    min_tokens: int = 0
    stop_tokens: list[int] = []
    sampling: Sampling = field(default_factory=Sampling)
    logprobs: int | None = None  # how many alternatives to report, up to MAX_LOGPROBS
    prompt_logprobs: bool = False
    grammar: str | None = None  # an llguidance grammar for the whole reply
    reasoning_budget: ReasoningBudget | None = None
    use_cache: bool = True
    cache_salt: str = ""
    cache_marks: list[int] = []  # prompt lengths that other prompts are likely to share
    cache_turn: int = 0  # the length at which the next user turn will part from this prompt, if it drops reasoning


class Abort(Struct, tag=True):
    """Drop a request. Outputs already on their way may still arrive; no ending follows."""

    id: str


class Sleep(Struct, tag=True):
    """Free the GPU's memory, once no request is in progress. One `Output` answers it."""

    id: str


class WakeUp(Struct, tag=True):
    """As any `Generate` would. One `Output` answers it."""

    id: str


class Shutdown(Struct, tag=True):
    pass


class Logprob(Struct, array_like=True):
    """Of the model's own distribution, before temperature, penalties and masks."""

    chosen: float
    top: list[tuple[int, float]]


class Output(Struct, kw_only=True, omit_defaults=True):
    """New tokens of one request. Its last output has `finish`; a stop token is included in `tokens`."""

    id: str
    tokens: list[int] = []
    logprobs: list[Logprob] = []
    prompt_logprobs: list[Logprob] = []  # in the first output, for every prompt token but the first
    cached_tokens: int = 0
    queue_s: float = 0.0  # how long the request waited for its first admission
    running_s: float = 0.0  # from then to this output
    finish: Literal["stop", "length", "error"] | None = None
    error: str = ""
    refused: bool = False  # the error lies in the request, so sending it again cannot help
    unavailable: bool = False  # the error is that the engine could not take it on for now


class Outputs(Struct, tag=True):
    outputs: list[Output]


class Ready(Struct, tag=True, kw_only=True):
    max_model_len: int
    vocab_size: int
    can_see: bool = False  # the model's vision encoder is loaded


class Status(Struct, tag=True, kw_only=True):
    """Sent about once a second, idle or busy. Counts run from start-up."""

    asleep: bool = False
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # share of the pages that running requests hold
    expert_uses: int = 0
    expert_hits: int = 0  # in the device's slots
    expert_ram_hits: int = 0
    expert_disk_hits: int = 0
    disk_reads: int = 0  # experts, for prefill too
    disk_seconds: float = 0.0  # for which decode has waited for them
    promotions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    saved_seconds: float = 0.0  # by speculation, against plain steps


class FirstProfile(Struct, tag=True):
    """Sent before `Ready`."""

    profile: bytes  # encoded, with an empty run
    path: str | None  # where to keep it


class Steps(Struct, tag=True, kw_only=True):
    """The routing of the decode steps since the last such message. Tokens and seconds run from start-up."""

    widths: list[int]  # tokens in each step
    experts: bytes  # int16 [tokens, layers, k]
    missed: bytes  # bool, likewise
    drafting: list[bytes]  # int32: the draft head's experts before each step, numbered through all layers
    resident: bytes  # bool [layers, experts], with a draft head's layers
    tokens: int  # that reached replies
    decode_seconds: float
    waiting_seconds: float
    status: Status


class Failed(Struct, tag=True):
    """The scheduler's last words."""

    message: str


MAX_LOGPROBS = 20

ToEngine = Generate | Abort | Sleep | WakeUp | Shutdown
FromEngine = Outputs | Ready | Status | FirstProfile | Steps | Failed

_decode_to_engine = msgpack.Decoder(ToEngine).decode


def to_frames(message: ToEngine) -> list[bytes | memoryview]:
    """Each picture's pixels follow as a frame of their own. Copying a conversation's would stall every stream."""
    if not isinstance(message, Generate):
        return [msgpack.encode(message)]
    without_pixels = replace(message, spans=[_with_pixels(span, memoryview(b"")) for span in message.spans])
    return [msgpack.encode(without_pixels), *(span.picture.pixels for span in message.spans)]


def from_frames(frames: Sequence[memoryview]) -> ToEngine:
    """Its pictures are views of the frames."""
    message: ToEngine = _decode_to_engine(frames[0])
    if isinstance(message, Generate):
        message.spans = [_with_pixels(span, pixels) for span, pixels in zip(message.spans, frames[1:], strict=True)]
    return message


def _with_pixels(span: Span, pixels: memoryview) -> Span:
    return replace(span, picture=replace(span.picture, pixels=pixels))


class Addresses(Struct, frozen=True):
    """Two PUSH/PULL pipes with no high-water mark. The front end binds both, and the scheduler connects."""

    requests: str
    replies: str

    @classmethod
    def inside(cls, folder: Path) -> "Addresses":
        return cls(f"ipc://{folder}/requests", f"ipc://{folder}/replies")
