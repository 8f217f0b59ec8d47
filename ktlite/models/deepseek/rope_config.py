"""The RoPE settings, under DeepSeek's keys and under those of transformers 5."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct

from ktlite.checkpoint.settings import agreed

Positive = Annotated[float, Meta(gt=0)]
Base = Annotated[float, Meta(gt=1)]  # YaRN takes logarithms to it


class Yarn(NamedTuple):
    factor: float
    original_max_position_embeddings: int
    beta_fast: float
    beta_slow: float


class Rope(NamedTuple):
    window_base: float  # of the layers that do not compress
    compress_base: float
    yarn: Yarn | None  # of the layers that compress


class RopeTable(Struct, frozen=True):
    rope_type: Literal["default", "yarn"] | None = None
    type: Literal["default", "yarn"] | None = None
    rope_theta: Base | None = None
    partial_rotary_factor: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Annotated[int, Meta(gt=0)] | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None

    # This YaRN changes frequencies only, and never scales the scores.
    fixed: ClassVar[dict[str, Any]] = {"attention_factor": 1.0, "truncate": True}

    def __post_init__(self) -> None:
        if self.mscale != self.mscale_all_dim:  # their ratio is an attention factor
            raise ValueError("mscale differs from mscale_all_dim")
        if self.yarn is None and self.factor not in (None, 1):
            raise ValueError("factor is set, but rope_type is not yarn")

    @property
    def yarn(self) -> Yarn | None:
        if not (self.rope_type or self.type) or agreed({"rope_type": self.rope_type, "type": self.type}) == "default":
            return None
        if self.factor is None or self.original_max_position_embeddings is None:
            raise ValueError("YaRN needs factor and original_max_position_embeddings")
        return Yarn(self.factor, self.original_max_position_embeddings, self.beta_fast, self.beta_slow)


class RopeTables(RopeTable, frozen=True):
    """Either one table, whose YaRN is for the layers that compress, or a table for each kind of layer."""

    main: RopeTable | None = None
    compress: RopeTable | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.main is None) != (self.compress is None):
            raise ValueError("main and compress must be set together")
        if self.main and self.main.yarn:
            raise ValueError("main has YaRN, which is supported only in compress")


def resolve_rope(
    rope_theta: float | None, compress_rope_theta: float | None, spellings: dict[str, RopeTables | None], share: float
) -> Rope:
    """`share` is the part of each head that RoPE rotates, by the config's other keys."""
    window_bases = {"rope_theta": rope_theta}
    compress_bases = {"compress_rope_theta": compress_rope_theta}
    shares: dict[str, float | None] = {"qk_rope_head_dim": share}
    yarns: dict[str, Yarn | None] = {}
    for key, tables in spellings.items():
        if tables is None:
            continue
        if tables.main and tables.compress:
            window_bases[f"{key}.main.rope_theta"] = tables.main.rope_theta
            compress_bases[f"{key}.compress.rope_theta"] = tables.compress.rope_theta
            shares[f"{key}.main.partial_rotary_factor"] = tables.main.partial_rotary_factor
            shares[f"{key}.compress.partial_rotary_factor"] = tables.compress.partial_rotary_factor
            yarns[f"{key}.compress"] = tables.compress.yarn
        if tables.yarn or not tables.compress:  # beside the two tables, a plain rope_type is only a leftover
            yarns[key] = tables.yarn
        if tables.rope_theta != compress_rope_theta:  # writers put either base here
            window_bases[f"{key}.rope_theta"] = tables.rope_theta
        shares[f"{key}.partial_rotary_factor"] = tables.partial_rotary_factor
    agreed(shares)
    distinct = set(yarns.values())
    if len(distinct) > 1:
        raise ValueError(f"{' and '.join(yarns)} disagree")
    return Rope(agreed(window_bases), agreed(compress_bases), distinct.pop() if distinct else None)
