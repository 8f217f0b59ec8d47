"""The table of operations that a model calls, filled with Triton's kernels or with their twins."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from importlib import import_module
from typing import Any

from torch import Tensor

from gpu_attention.hyper_connection import Streams


def _from(module: str) -> Any:
    return field(metadata={"module": f"gpu_attention.{module}"})


@dataclass(frozen=True)
class Kernels:
    """Each operation is documented at its twin, `NAME_twin` in the module given here."""

    linear: Callable[..., Tensor] = _from("linear")
    gated_linear: Callable[..., Tensor] = _from("linear")
    rms_norm: Callable[..., Tensor] = _from("norm")
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]] = _from("norm")
    hyper_connect: Callable[..., tuple[Streams, Tensor]] = _from("hyper_connection")
    window_rows: Callable[..., Tensor] = _from("compressor")
    compress: Callable[..., None] = _from("compressor")
    remember: Callable[..., None] = _from("rings")
    select_entries: Callable[..., Tensor] = _from("indexer")
    sparse_attention: Callable[..., Tensor] = _from("sparse_attention")
    paged_attention: Callable[..., Tensor] = _from("paged_attention")
    route: Callable[..., None] = _from("router")
    mix_experts: Callable[..., None] = _from("experts")
    grouped_experts: Callable[..., None] = _from("experts")
    sum_pairs: Callable[..., None] = _from("experts")
    post_misses: Callable[..., Tensor] = _from("doorbell")
    collect_answers: Callable[..., None] = _from("doorbell")
    fetch_experts: Callable[..., None] = _from("transfer")
    copy_words: Callable[..., None] = _from("transfer")

    @classmethod
    def triton(cls) -> "Kernels":
        return cls._with_suffix("")

    @classmethod
    def twins(cls) -> "Kernels":
        return cls._with_suffix("_twin")

    @classmethod
    def _with_suffix(cls, suffix: str) -> "Kernels":
        return cls(*(getattr(import_module(each.metadata["module"]), each.name + suffix) for each in fields(cls)))
