"""The table of operations that a model calls, filled with Triton's kernels or with their twins."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from torch import Tensor

from gpu_attention.dense.hyper_connection import Streams

_MODULES = {
    "dense.linear": ("linear", "gated_linear"),
    "dense.norm": ("rms_norm", "add_rms_norm"),
    "dense.hyper_connection": ("hyper_connect",),
    "attention.compressor": ("window_rows", "compress"),
    "attention.rings": ("remember",),
    "attention.indexer": ("select_entries",),
    "attention.sparse_attention": ("sparse_attention",),
    "attention.paged_attention": ("paged_attention",),
    "experts.router": ("route",),
    "experts.products": ("mix_experts", "grouped_experts", "sum_pairs"),
    "drafts": ("follow_draws", "chain_drafts", "draft_confidence"),
    "experts.doorbell": ("post_misses", "collect_answers"),
    "experts.transfer": ("fetch_experts", "copy_words"),
}


@dataclass(frozen=True)
class Kernels:
    """Each operation is documented at its twin, `NAME_twin`."""

    linear: Callable[..., Tensor]
    gated_linear: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]]
    hyper_connect: Callable[..., tuple[Streams, Tensor]]
    window_rows: Callable[..., Tensor]
    compress: Callable[..., None]
    remember: Callable[..., None]
    select_entries: Callable[..., Tensor]
    sparse_attention: Callable[..., Tensor]
    paged_attention: Callable[..., Tensor]
    route: Callable[..., None]
    mix_experts: Callable[..., None]
    grouped_experts: Callable[..., None]
    sum_pairs: Callable[..., None]
    follow_draws: Callable[..., None]
    chain_drafts: Callable[..., Tensor]
    draft_confidence: Callable[..., Tensor]
    post_misses: Callable[..., Tensor]
    collect_answers: Callable[..., None]
    fetch_experts: Callable[..., None]
    copy_words: Callable[..., None]

    @classmethod
    def triton(cls) -> "Kernels":
        return cls._with_suffix("")

    @classmethod
    def twins(cls) -> "Kernels":
        return cls._with_suffix("_twin")

    @classmethod
    def _with_suffix(cls, suffix: str) -> "Kernels":
        modules = {
            name: import_module(f"gpu_attention.{module}") for module, names in _MODULES.items() for name in names
        }
        return cls(**{name: getattr(module, name + suffix) for name, module in modules.items()})
