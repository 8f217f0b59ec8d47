"""What a report says. `ktlite report --json` prints it as it stands."""

from msgspec import Struct

from ktlite.profile.format import Setup, Shape, Usage


class TokenTime(Struct, kw_only=True):
    """Seconds for each token. The total, the drive's and the waiting are measured, and the rest is derived."""

    total: float
    gpu: float
    pools: float
    pcie: float
    disk: float
    waiting: float


class PoolUse(Struct, kw_only=True):
    """In bytes a second."""

    node: int | None
    threads: int
    bandwidth: float | None  # while it computes; measured at start-up
    limit: float | None  # likewise
    average: float  # over the run's decoding; derived


class Moment(Struct, kw_only=True):
    """A stretch of the run."""

    routed: int  # tokens routed by its end
    hit_rate: float
    promotions_per_token: float


class Prediction(Struct, kw_only=True):
    gpu_experts: int
    dynamic: bool
    hit_rate: float
    tokens_per_second: float
    more_bytes: int  # of the device's memory than now
    fits: bool


class RamPrediction(Struct, kw_only=True):
    more_bytes: int
    disk_share: float
    tokens_per_second: float


class Speculation(Struct, kw_only=True):
    drafted: int
    accepted: int
    acceptance: float
    saved_seconds: float
    gain: float  # the speed against plain steps'


class Decoding(Struct, kw_only=True):
    tokens: int
    steps: int
    tokens_per_second: float  # of all streams together, without the waiting
    hit_rate: float
    ram_share: float  # of the choices, as `hit_rate` is the GPU's
    disk_share: float
    layer_hit_rates: list[float]
    promotions: int
    timeline: list[Moment]
    token_time: TokenTime
    speculation: Speculation | None
    replayed_tokens: int
    predictions: list[Prediction]
    ram_predictions: list[RamPrediction]  # if some experts are only in the files


class Report(Struct, kw_only=True):
    version: int = 1
    shape: Shape
    setup: Setup
    decoding: Decoding | None  # None before the first decode step
    pools: list[PoolUse]
    usage: Usage
    advice: list[str]
