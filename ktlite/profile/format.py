"""What a profile holds. It is stored as JSON."""

from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from ktlite.config import Promotion
from ktlite.errors import KtliteError

VERSION = 1

Count = Annotated[int, Meta(ge=0, le=1 << 53)]
Size = Annotated[int, Meta(ge=1, le=1 << 53)]
Share = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Rate = Annotated[float, Meta(ge=1e-12, le=1e15)]


class ProfileError(KtliteError):
    """A profile cannot be read, or cannot be kept where it is asked for."""


class Shape(Struct, frozen=True, kw_only=True):
    """A model's routed experts, without those of its draft head."""

    family: str
    layers: Size
    table_layers: Count  # the first layers, which route by token id
    experts: Size  # in each layer
    top_k: Size
    expert_bytes: Size  # the mean
    layer_numbers: tuple[Count, ...] = ()  # in the model, if that has other layers too, without experts

    def model_layer(self, layer: int) -> int:
        return self.layer_numbers[layer] if self.layer_numbers else layer

    def __str__(self) -> str:
        size = f"{self.expert_bytes / 2**20:.3g} MB each"
        return f"{self.family} with {self.layers} layers of {self.experts} experts ({size}, {self.top_k} to a token)"


class Pool(Struct, frozen=True, kw_only=True):
    node: Count | None
    threads: Size
    slice_bytes: Size  # of an expert of mean size
    limit: Rate | None  # bytes a second that its cores can read, computing nothing


class SizeClass(Struct, frozen=True, kw_only=True):
    """The layers whose experts have the same formats, a draft head's too, and their part of `Setup`'s counts."""

    formats: str
    layers: list[Count]
    expert_bytes: Size
    slots: dict[int, Count]
    gpu_only: Count
    on_disk: Count = 0


class Setup(Struct, frozen=True, kw_only=True):
    """What was chosen and measured at start-up."""

    model: str
    gpu: str | None
    gpu_experts: Count
    most_gpu_experts: Count  # that fit
    slots: dict[int, Count]  # hot slots in all, for this value of --gpu-experts and for those worth predicting
    gpu_only: Count  # hot experts that have no copy in RAM
    ram_experts: Count | None = None
    size_classes: list[SizeClass] = []  # a stored profile may lack them
    dynamic: bool
    promotion: Promotion
    speculate: str
    tier: str
    pools: list[Pool]
    pool_seconds: Rate | None  # for one expert of mean size, by all pools together
    upload_seconds: Rate | None  # for one over PCIe
    contention: Rate  # how many times slower both get when both run
    fetches: Annotated[list[Count], Meta(min_length=1)]  # experts that cross PCIe, by one token's misses in a layer

    @property
    def disk_bytes(self) -> int:
        """Of the experts that are only in the files."""
        return sum(each.on_disk * each.expert_bytes for each in self.size_classes)


class Usage(Struct, kw_only=True):
    """Over all runs. The rows of table layers stay zero."""

    tokens: Count
    counts: list[list[Count]]  # [layers, experts]
    resident: list[list[Count]]  # each layer's hot experts, when the counts last grew

    def per_token(self, shape: Shape) -> np.ndarray:
        """[layers, experts]. A table spreads its tokens about evenly."""
        usage = np.array(self.counts) / max(self.tokens, 1)
        usage[: shape.table_layers] = shape.top_k / shape.experts if self.tokens else 0
        return usage


class Stretch(Struct, array_like=True):
    routed: Count = 0  # tokens, with rejected drafts
    hits: Count = 0
    promotions: Count = 0


class Replayed(Struct, frozen=True, kw_only=True):
    gpu_experts: Count
    dynamic: bool
    hit_rate: Share
    misses: list[Count]  # as in `Run`
    disk_share: Share = 0.0  # of the choices, those that come from the files


class MoreRam(Struct, frozen=True, kw_only=True):
    more_bytes: Count
    disk_share: Share


class WhatIf(Struct, frozen=True, kw_only=True):
    """From the run's latest steps."""

    routed: Size
    hit_rate: Share  # that they really had
    replays: list[Replayed]
    more_ram: list[MoreRam] = []


class Run(Struct, kw_only=True):
    """Totals of one start's decode steps."""

    steps: Count = 0
    routed: Count = 0  # tokens, with rejected drafts
    tokens: Count = 0  # that reached replies
    decode_seconds: Amount = 0.0
    waiting_seconds: Amount = 0.0  # for which replies stood still behind a prefill
    disk_seconds: Amount = 0.0  # the part of `decode_seconds` that went on waiting for the drive
    disk_hits: Count = 0
    layer_hits: list[Count] = []
    misses: list[Count] = []  # how often a layer of a step missed 0, 1, 2… distinct experts
    promotions: Count = 0
    drafted: Count = 0
    accepted: Count = 0
    saved_seconds: Annotated[float, Meta(ge=-1e15, le=1e15)] = 0.0  # by drafts, against plain steps
    timeline: list[Stretch] = []
    what_if: WhatIf | None = None


class Profile(Struct, kw_only=True):
    format: Literal["ktlite-profile"] = "ktlite-profile"
    version: Size = VERSION
    shape: Shape
    setup: Setup
    usage: Usage
    run: Run = field(default_factory=Run)

    def __post_init__(self) -> None:
        shape = self.shape
        usage = self.usage
        run = self.run
        if not (
            len(usage.counts) == len(usage.resident) == shape.layers
            and len(shape.layer_numbers) in (0, shape.layers)
            and all(len(row) == shape.experts for row in usage.counts)
            and all(expert < shape.experts for row in usage.resident for expert in row)
            and len(run.layer_hits) == (shape.layers if run.routed else 0)
            and max(run.layer_hits, default=0) <= run.routed * shape.top_k
        ):
            raise ValueError("its counts do not fit its model")


class _Label(Struct):
    format: Literal["ktlite-profile"]
    version: int


def encode(profile: Profile) -> bytes:
    return msgspec.json.encode(profile)


def decode(data: bytes, source: object) -> Profile:
    try:
        if (version := msgspec.json.decode(data, type=_Label).version) > VERSION:
            raise ProfileError(
                f"{source} is a profile of version {version}, and this ktlite reads up to {VERSION}. Upgrade ktlite."
            )
        return msgspec.json.decode(data, type=Profile)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProfileError(f"{source} is damaged, or is not a ktlite profile ({error}).") from None
