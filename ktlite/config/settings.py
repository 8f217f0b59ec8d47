"""The settings. Each described field of `Config` is also a flag, with its description as the help text."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

CONFIG_VERSION = 1
DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The settings that mean nothing to a model that is loaded without HTTP.
SERVE_ONLY = (
    "host",
    "port",
    "served_model_name",
    "api_key_file",
    "allow_no_api_key",
    "allowed_host",
    "allowed_origin",
    "max_queue",
    "drain_seconds",
    "idle_sleep",
    "log_level",
    "in_process",
)

Auto = Literal["auto"]
Count = Annotated[int, Meta(ge=1)]
Tokens = Annotated[int, Meta(ge=1, extra={"unit": "tokens"})]
Share = Annotated[float, Meta(ge=0, le=1, extra={"unit": "share"})]
Gigabytes = Annotated[float, Meta(ge=0, le=1e6, extra={"unit": "GB"})]  # of 2³⁰ bytes, as RAM and cards are sold
Rate = Annotated[float, Meta(ge=0.001, le=1000, extra={"unit": "GB/s"})]  # of 10⁹ bytes, as drives are sold
# Of memory. A smaller number is more likely TB/s, or has a dot for thousands, as 1.792 does.
Bandwidth = Annotated[float, Meta(ge=10, le=100_000, extra={"unit": "GB/s"})]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
EffortName = Literal["auto", "minimal", "low", "medium", "high", "xhigh", "max"]
_PATH = Meta(extra={"unit": "path"})
_SECONDS = Meta(extra={"unit": "seconds"})


def _help(text: str) -> Meta:
    return Meta(description=text)


class Pool(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    node: Annotated[int, Meta(ge=0)] | None = None
    cores: Annotated[str, Meta(extra={"unit": "cores"})] | None = None  # such as "0-15,32-47"
    threads: Count | None = None
    share: Annotated[float, Meta(gt=0, extra={"unit": "share"})] | None = None  # of each expert's width


class Promotion(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    half_life: Annotated[float, Meta(ge=1)] = 24  # decode steps
    margin: Annotated[float, Meta(ge=0)] = 1  # uses by which a newcomer must beat its victim
    uploads_per_step: Count = 32  # with those still in flight, so about half as many start in each step


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: Count = CONFIG_VERSION
    model: Annotated[str, _PATH] = DEFAULT_MODEL

    host: Annotated[str, _help("Address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), _help("Port to listen on; 0 takes a free one.")] = 8000
    served_model_name: Annotated[str | None, _help("The name in /v1/models. By default MODEL.")] = None
    api_key_file: Annotated[
        str | None, _PATH, _help("File with the key that clients must send. Or set KTLITE_API_KEY.")
    ] = None
    allow_no_api_key: Annotated[bool, _help("Listen beyond loopback although no key is set.")] = False
    allowed_host: Annotated[tuple[str, ...], _help("A further name that clients may reach the server by.")] = ()
    allowed_origin: Annotated[tuple[str, ...], _help("A web origin whose pages may call the server.")] = ()
    max_queue: Annotated[Count, _help("Requests in progress, beyond which more are refused.")] = 256
    drain_seconds: Annotated[float, Meta(ge=0), _SECONDS, _help("How long running replies may take after SIGTERM.")] = (
        30
    )
    idle_sleep: Annotated[
        Annotated[float, Meta(gt=0), _SECONDS] | None,
        _help("Seconds without a request, after which the GPU's memory is freed."),
    ] = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _help("The least that is logged.")] = "info"

    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=100)] | None, _help("For requests that set none, as are the next. 0 is greedy.")
    ] = None
    top_p: Annotated[
        Annotated[float, Meta(ge=0.001, le=1, extra={"unit": "share"})] | None,
        _help("Keep the likeliest tokens up to this share."),
    ] = None
    top_k: Annotated[Annotated[int, Meta(ge=-1, le=1 << 30)] | None, _help("Keep so many tokens; 0 keeps all.")] = None
    min_p: Annotated[Share | None, _help("Drop tokens below this share of the likeliest one.")] = None
    presence_penalty: Annotated[Penalty | None, _help("Taken from the logit of each token in the reply.")] = None
    frequency_penalty: Annotated[Penalty | None, _help("The same, for each time that it is there.")] = None
    repetition_penalty: Annotated[
        Annotated[float, Meta(ge=0.01, le=100)] | None, _help("Divides the logits of tokens seen so far; 1 is none.")
    ] = None
    max_tokens: Annotated[Tokens | None, _help("The length at which a reply is cut.")] = None
    reasoning: Annotated[Literal["on", "off", "auto"], _help("Whether the model reasons before it answers.")] = "auto"
    reasoning_effort: Annotated[EffortName | Annotated[int, Meta(ge=1, le=100)], _help("And how hard.")] = "auto"

    release: Annotated[
        Literal["auto", "first", "0731"], _help("Which DeepSeek-V4 it is, for the wording of reasoning efforts.")
    ] = "auto"
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), _help("auto, cpu or cuda[:N].")] = "auto"
    precision: Annotated[Literal["fast", "reference"], _help("reference is float32 throughout, and slow.")] = "fast"
    kv_cache: Annotated[Literal["bf16", "fp8"], _help("fp8 halves the keys and values, and rounds them.")] = "bf16"
    gpu_experts: Annotated[Annotated[int, Meta(ge=0)] | Auto, _help("Hot experts for each layer, on average.")] = "auto"
    ram_experts: Annotated[Annotated[int, Meta(ge=0)] | Auto, _help("Experts in RAM for each layer, on average.")] = (
        "auto"
    )
    gpu_memory: Annotated[Gigabytes | None, _help("The most GPU memory to use. By default all that is free.")] = None
    ram: Annotated[Gigabytes | None, _help("The most RAM to use. By default all that is available.")] = None
    lookup_tables: Annotated[
        Literal["auto", "ram", "disk"], _help("Where Engram's tables are read from. auto uses spare RAM.")
    ] = "auto"
    max_model_len: Annotated[Tokens | None, _help("Longest prompt plus reply. By default what fits.")] = None
    cache_tokens: Annotated[Tokens | Auto, _help("Tokens of KV cache on the GPU, for all requests together.")] = "auto"
    max_num_seqs: Annotated[Count, Meta(le=1024), _help("Requests that run at once.")] = 8
    prefill_chunk: Annotated[Tokens | Auto, _help("Prompt tokens computed at once.")] = "auto"

    prefix_cache: Annotated[bool, _help("Reuse the state of earlier prompts.")] = True
    cache_ram: Annotated[Gigabytes | Auto, _help("RAM for cached prompts that leave the GPU.")] = "auto"
    cache_dir: Annotated[str | None, _PATH, _help("Folder in which cached prompts survive a restart.")] = None
    cache_dir_size: Annotated[Gigabytes, _help("The most that --cache-dir may hold.")] = 32

    speculate: Annotated[Literal["auto", "off", "dspark", "mtp", "lookup"], _help("Where drafts come from.")] = "auto"
    draft: Annotated[str | None, _PATH, _help("GGUF file with an MTP or DSpark head for a GGUF model.")] = None
    placement: Annotated[Literal["dynamic", "static"], _help("Whether hot experts follow the routing.")] = "dynamic"
    profile: Annotated[
        str | None, _PATH, _help("File that keeps routing and timing, for reports and the next start.")
    ] = None
    dispatch: Annotated[Literal["auto", "doorbell", "zmq"], _help("How decode reaches the pools.")] = "auto"
    pcie_share: Annotated[Share | Auto, _help("Share of missed experts sent to the GPU, not to the pools.")] = "auto"
    prefetch: Annotated[Literal["auto", "off"], _help("Read the next layer's likely experts ahead, where it pays.")] = (
        "auto"
    )
    cpu_threads: Annotated[Count | None, _help("Threads of all pools together. By default most cores.")] = None
    cpu_tier: Annotated[Literal["auto", "amx", "avx512", "avx2", "portable"], _help("The pools' kernels.")] = "auto"
    disk_rate: Annotated[Rate | None, _help("GB/s that the model's drive reads, for `plan`'s estimate.")] = None
    gpu_bandwidth: Annotated[Bandwidth | None, _help("GB/s of another card's memory, for `plan`'s estimate.")] = None
    ram_bandwidth: Annotated[Bandwidth | None, _help("GB/s at which the cores read RAM, for `plan`'s estimate.")] = None
    huge_pages: Annotated[bool, _help("Keep the experts in huge pages, where the system gives them.")] = True
    debug_numerics: Annotated[bool, _help("Name the first operation that gives NaN. Slow.")] = False
    in_process: Annotated[bool, _help("Run all parts as threads of one process, for a debugger.")] = False

    pools: tuple[Pool, ...] = ()
    promotion: Promotion = field(default_factory=Promotion)
