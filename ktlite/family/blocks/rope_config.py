"""RoPE's settings, under the keys of transformers 4 and 5. It needs no torch, since the front end reads configs too."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from ktlite.checkpoint.settings import agreed

Positive = Annotated[float, Meta(gt=0)]
Base = Annotated[float, Meta(gt=1)]  # YaRN takes logarithms to it
Share = Annotated[float, Meta(gt=0, le=1)]


class Yarn(NamedTuple):
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float  # on the rotated channels of queries and of keys


class Rope(NamedTuple):
    channels: int  # the first of each head, which rotate as two halves
    base: float
    yarn: Yarn | None

    def context(self, max_positions: int) -> int:
        """Publishers tell users to add YaRN to a config, and to leave its `max_position_embeddings` as it is."""
        if self.yarn is None:
            return max_positions
        return max(max_positions, int(self.yarn.factor * self.yarn.original_positions))


class RopeParameters(Struct, frozen=True):
    """`rope_parameters`, or `rope_scaling`."""

    rope_type: str | None = None
    type: str | None = None
    rope_theta: Base | None = None
    partial_rotary_factor: Share | None = None
    factor: Annotated[float, Meta(ge=1)] | None = None
    original_max_position_embeddings: Annotated[int, Meta(gt=0)] | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Annotated[float, Meta(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Meta(ge=0)] | None = None

    def __post_init__(self) -> None:
        if self.kind == "default" and (self.factor not in (None, 1) or self.attention_factor not in (None, 1)):
            raise ValueError("factor or attention_factor is set, but rope_type is not yarn")

    @property
    def kind(self) -> Literal["default", "yarn"]:
        kind = agreed({"rope_type": self.rope_type, "type": self.type}) if self.rope_type or self.type else "default"
        if kind not in ("default", "yarn"):
            raise ValueError(f'rope_type is "{kind}", and only "default" and "yarn" are supported')
        return "yarn" if kind == "yarn" else "default"

    def yarn(self, max_positions: int) -> Yarn | None:
        if self.kind == "default":
            return None
        original = self.original_max_position_embeddings or max_positions
        factor = self.factor or max_positions / original
        growth = 0.1 * math.log(max(factor, 1))
        if self.attention_factor:
            attention_factor = self.attention_factor
        elif self.mscale and self.mscale_all_dim:
            attention_factor = (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        else:
            attention_factor = 1 + growth
        return Yarn(factor, original, self.beta_fast or 32, self.beta_slow or 1, self.truncate, attention_factor)


def resolve_rope(
    head_dim: int,
    max_positions: int,
    tables: Mapping[str, RopeParameters | None],
    *,
    rope_theta: float | None,
    partial_rotary_factor: float | None,
    rotary_dim: int | None = None,
    default_base: float,
    default_share: float = 1.0,
) -> Rope:
    """`tables` are by their keys. For `__post_init__`: it raises ValueError if two spellings disagree."""
    given = {key: table for key, table in tables.items() if table is not None}
    bases = {"rope_theta": rope_theta} | {f"{key}.rope_theta": table.rope_theta for key, table in given.items()}
    base = agreed(bases) if any(bases.values()) else default_base

    shares = {"partial_rotary_factor": partial_rotary_factor}
    shares |= {f"{key}.partial_rotary_factor": table.partial_rotary_factor for key, table in given.items()}
    widths = {"rotary_dim": rotary_dim} | {key: int(head_dim * share) for key, share in shares.items() if share}
    channels = agreed(widths) if any(width is not None for width in widths.values()) else int(head_dim * default_share)
    if channels % 2 or not 0 < channels <= head_dim:
        raise ValueError(f"rotary_dim or partial_rotary_factor has RoPE rotate {channels} of {head_dim} channels")

    yarns = {table.yarn(max_positions) for table in given.values()}
    if len(yarns) > 1:
        raise ValueError(f"{' and '.join(given)} disagree")
    return Rope(channels, base, yarns.pop() if yarns else None)
