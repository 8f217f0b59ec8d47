"""What the HTTP server asks of an engine, in terms that belong to no API dialect and no model.

The server parses bodies, checks types and ranges, and frames replies. The backend owns everything that needs a
tokenizer or a model's tags: prompts, detokenizing, stop strings, tool-call parsing and ids, and grammars.
Every method is called on the server's event loop and must not block it for long.
"""

from collections.abc import AsyncGenerator
from typing import Any, Literal, Protocol

from msgspec import Struct, field

MAX_TOP_LOGPROBS = 20

EffortLevel = Literal["low", "medium", "high", "max"]
Effort = EffortLevel | int  # a number is from 1 to 100
TokenKind = Literal["text", "reasoning", "silent"]  # a silent token, such as the stop token, is part of no text
FinishReason = Literal["stop", "length", "tool_calls"]


class BackendError(Exception):
    """The engine failed. The messages of this class and its subclasses are shown to the client."""


class Unavailable(BackendError):
    """The engine is loading, dead or shutting down."""


class InvalidRequest(BackendError):
    """The client's fault. `param` names the field, as the chat completions API spells it."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflow(InvalidRequest):
    """The prompt leaves no room for a reply. Each dialect words this in the way that makes its clients compact."""

    def __init__(self, prompt_tokens: int, max_model_len: int) -> None:
        super().__init__(f"the prompt has {prompt_tokens} tokens, and the context holds {max_model_len}")
        self.prompt_tokens = prompt_tokens
        self.max_model_len = max_model_len


class Namespace(Struct, frozen=True):
    """For a tool that its client puts in a group. The `name` of that tool, and of its calls, joins both names here."""

    name: str
    member: str  # the tool's name within the group
    description: str | None = None


class Tool(Struct, frozen=True, kw_only=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema, its keys in the client's order
    strict: bool = False  # enforce the schema while sampling
    deferred: bool = False  # callable, but left out of the prompt's head: see `Message.loaded_tools`
    namespace: Namespace | None = None


class ToolCall(Struct, frozen=True, kw_only=True):
    id: str  # as in `CallStart`, if the call was sampled here
    name: str
    arguments: str  # meant to be a JSON object, but it is whatever the client sent
    namespace: Namespace | None = None


class ImagePart(Struct, frozen=True):
    data: str  # meant to be a data URL or base64, but it is whatever the client sent
    place: str  # its path in the body
    note: str  # what a model that cannot see is told instead


class Message(Struct, frozen=True, kw_only=True):
    """Roles come in any order, and a system message may stand anywhere. Text parts are joined by two newlines."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""  # with the note of each image
    parts: tuple[str | ImagePart, ...] = ()  # user and tool only, if it has images: `content` for a model that can see
    reasoning: str | None = None  # assistant only; None if the client sent none back
    tool_calls: tuple[ToolCall, ...] = ()  # assistant only
    tool_call_id: str = ""  # tool only: the call that this result answers
    is_aside: bool = False  # user only: it comes with the tool results before it, so the tool loop goes on
    loaded_tools: tuple[Tool, ...] = ()  # not assistant: deferred tools whose schemas are shown after `content`


class ResponseFormat(Struct, frozen=True):
    schema: dict[str, Any] | None = None  # None asks for any JSON object
    strict: bool = True  # if not, keywords that cannot be enforced are passed over instead of refused


class Pattern(Struct, frozen=True):
    """What the answer's text must match: just one of the three."""

    param: str  # the field that asked for it
    choices: tuple[str, ...] = ()
    regex: str = ""
    grammar: str = ""  # in GBNF or Lark


class Conversation(Struct, frozen=True, kw_only=True):
    messages: tuple[Message, ...]  # never empty
    tools: tuple[Tool, ...] = ()  # every callable tool, the deferred ones too; names are unique
    tool_choice: Literal["auto", "none", "required"] = "auto"  # "required" only comes with tools
    forced_tool: str | None = None  # with "required": the one of `tools` that must be called
    allowed_tools: tuple[str, ...] | None = None  # some of `tools`, which are all shown: no other may be called
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    thinking: bool | None = None  # None is the model's default
    effort: Effort | None = None  # likewise
    adaptive_thinking: bool = False  # with `thinking`: a model that can is to decide for each reply whether it thinks
    preserve_thinking: bool | None = None  # show the reasoning of earlier turns, if the model has that switch
    reasoning_budget: int | None = None  # after this many tokens the reasoning is ended, and the answer begins
    continue_final_message: bool = False  # the last message is the assistant's, and the reply goes on from its text
    continue_reasoning: bool = False  # that message has no text yet, and the reply goes on from its reasoning

    @property
    def images(self) -> list[ImagePart]:
        return [part for message in self.messages for part in message.parts if isinstance(part, ImagePart)]


class RawPrompt(Struct, frozen=True):
    """Gets no chat template, and its reply is not parsed: all of it is `Delta.text`."""

    content: str | list[int]  # the backend checks the range of ids, and refuses a prompt of no tokens
    add_special_tokens: bool = True  # for text: whatever the tokenizer adds by itself
    response_format: ResponseFormat | None = None


Prompt = Conversation | RawPrompt


class Sampling(Struct, frozen=True, kw_only=True):
    """None is the checkpoint's default. Values are finite and in range; the backend checks `logit_bias`'s ids."""

    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 keeps every token
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)


class GenerationRequest(Struct, frozen=True, kw_only=True):
    prompt: Prompt
    sampling: Sampling = field(default_factory=Sampling)
    pattern: Pattern | None = None  # never together with the prompt's `response_format`
    max_tokens: int | None = None  # the backend clamps it to the room left; None is all of that; 0 only scores
    min_tokens: int = 0  # the backend clamps it to `max_tokens`
    stop: tuple[str, ...] = ()  # none is empty
    stop_token_ids: tuple[int, ...] = ()  # they end the reply even with `ignore_eos`; the backend checks their range
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report for each token, up to MAX_TOP_LOGPROBS
    echo: bool = False  # raw prompts only: an `Echo` precedes the reply
    stream_calls: bool = False  # give out calls while they are sampled, so that one may yet be abandoned
    cache_prompt: bool = True
    cache_salt: str = ""


class Candidate(Struct, frozen=True):
    piece: bytes  # the token's own bytes, which need not be whole characters
    logprob: float | None  # None for a prompt's first token


class Logprobs(Struct, frozen=True):
    chosen: Candidate
    top: tuple[Candidate, ...] = ()  # most likely first


class Echo(Struct, frozen=True):
    text: str  # the prompt
    logprobs: tuple[Logprobs, ...] = ()  # if asked for, one for each prompt token


class Delta(Struct, frozen=True, kw_only=True):
    """One for each sampled token, the stop token too, even if it releases no text. `reasoning` precedes `text`.

    Both hold whole characters and no part of a stop string or a tag. Text that is released apart from a token,
    such as at the reply's end, comes in a further `Delta` whose `token` is None.
    """

    token: int | None = None
    kind: TokenKind = "text"  # of the token, whenever its text is released; the end of the reasoning is reasoning
    reasoning: str = ""
    text: str = ""
    logprobs: Logprobs | None = None  # if asked for, with every token


class CallStart(Struct, frozen=True):
    """The call is whole if text, another call or the `Finish` follows it, and no `CallAbandoned`."""

    id: str  # unique; letters, digits, "_" and "-"
    name: str


class CallArguments(Struct, frozen=True):
    """A piece of the latest call's arguments. There is at least one, and together they are a JSON object.

    They are no JSON before the last. No text or reasoning comes between a call's start and its last piece.
    """

    text: str
    key: str | None = None  # of a string argument that is streamed from its start, if this piece lengthens it
    characters: str = ""  # what it adds to that string, unescaped. The string's end may come without them


class CallAbandoned(Struct, frozen=True):
    """The latest call turned out cut or broken, so its pieces stay unclosed. Only with `stream_calls`."""


class Usage(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0  # part of `prompt_tokens`
    reasoning_tokens: int = 0  # part of `completion_tokens`

    @property
    def prefilled_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    @property
    def decoded_tokens(self) -> int:
        """The first token comes with the prefill."""
        return max(self.completion_tokens - 1, 0)


class Timing(Struct, frozen=True, kw_only=True):
    """By the engine's clock, so a slow client changes none of it."""

    queue_s: float = 0.0  # until the engine took the request on
    prefill_s: float = 0.0  # from then to the first token
    decode_s: float = 0.0  # from the first token to the last


class Progress(Struct, frozen=True, kw_only=True):
    """How far a reply has come, and how fast."""

    usage: Usage
    timing: Timing = field(default_factory=Timing)

    @property
    def prefill_speed(self) -> float:
        """In tokens a second, or 0."""
        return self.usage.prefilled_tokens / self.timing.prefill_s if self.timing.prefill_s else 0.0

    @property
    def decode_speed(self) -> float:
        return self.usage.decoded_tokens / self.timing.decode_s if self.timing.decode_s else 0.0


class Prefilled(Progress, frozen=True, kw_only=True):
    """A reply's first event: what there is to log about its prompt, should it never finish."""


class Finish(Progress, frozen=True, kw_only=True):
    reason: FinishReason
    stop_string: str | None = None  # the one that matched, if one ended the reply


Event = Prefilled | Echo | Delta | CallStart | CallArguments | CallAbandoned | Finish


class Prepared(Protocol):
    """A request that has been rendered and found valid. It holds nothing in the engine, and may simply be dropped."""

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def starts_in_reasoning(self) -> bool: ...

    def generate(self, request_id: str, seed: int | None) -> AsyncGenerator[Event, None]:
        """Sample one reply; the server calls this once for each choice, with a unique id and 0 <= seed < 2**63.

        The stream ends with exactly one `Finish`, or raises a `BackendError`. Closing it, or cancelling the task
        that waits on it, aborts the request, so its clean-up must not await. A slow reader must not stall others.
        """


class ModelInfo(Struct, frozen=True, kw_only=True):
    name: str  # as served
    root: str  # the folder or Hugging Face id
    max_model_len: int | None = None  # None while loading
    can_see: bool = False  # it is shown the images in `Message.parts`


class Health(Struct, frozen=True):
    state: Literal["loading", "ready", "stopping", "dead"]  # a stuck engine counts as dead
    detail: str = ""


class Stats(Struct, frozen=True, kw_only=True):
    """Counts run from start-up."""

    asleep: bool = False
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # share of the pages that running requests hold
    expert_uses: int = 0
    expert_hits: int = 0  # on the GPU
    expert_ram_hits: int = 0
    expert_disk_hits: int = 0
    disk_reads: int = 0  # experts, for prefill too
    disk_seconds: float = 0.0  # for which decode has waited for them
    tier_seconds: dict[str, float] = {}  # decode's, by "gpu", "ram" and "disk"
    promotions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    saved_seconds: float = 0.0  # by speculation, against plain steps; negative if it has lost time
    repairs: dict[str, int] = field(default_factory=dict)  # repaired tool calls, by kind of repair


class Backend(Protocol):
    """`model`, `health` and `stats` answer at once in any state. The rest is called only while health is "ready"."""

    def model(self) -> ModelInfo: ...

    def health(self) -> Health: ...

    def stats(self) -> Stats: ...

    async def prepare(self, request: GenerationRequest) -> Prepared:
        """Render, validate and count, before any header is sent. Raises `InvalidRequest` or `Unavailable`."""

    async def sleep(self) -> None:
        """Free the GPU's memory, once no request is in progress. Health stays "ready": any request wakes it."""

    async def wake_up(self) -> None:
        """Raises `Unavailable` if the memory is not to be had."""

    async def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that `prepare` would give the engine, however many. The engine is not involved."""

    async def detokenize(self, tokens: list[int]) -> str:
        """Special tokens are spelt out. Raises `InvalidRequest` for an id outside the vocabulary."""
