from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from cpu_experts.formats import FORMATS
from cpu_experts.layout import ExpertFormats
from ktlite.config import Config
from ktlite.engine.machine import choose_device, read_machine
from ktlite.errors import KtliteError
from ktlite.tools.bench.kernels import card
from ktlite.tools.bench.kernels.attention import CONTEXT_LIMIT, Layer, attention_cases
from ktlite.tools.bench.kernels.attention_v41 import V41Layer
from ktlite.tools.bench.kernels.cases import FLASH, HEADINGS, Cases
from ktlite.tools.bench.kernels.grouped_attention import grouped_attention_cases
from ktlite.tools.bench.kernels.linear_attention import linear_attention_cases
from ktlite.tools.bench.kernels.pool import time_pools
from ktlite.tools.bench.kernels.products import product_cases

_MOST_TOP_K = 16


def time_kernels(
    config: Config,
    counts: Sequence[int],
    contexts: Sequence[int],
    only: str,
    weight_format: str,
    sizes: Sequence[int] | None,
) -> Iterator[str]:
    """The report, a line at a time. `only` is a part of the wanted cases' names.

    `sizes` are the experts' hidden size, width and top-k, if not V4-Flash's.
    """

    def wanted(cases: Cases) -> Cases:
        return {name: case for name, case in cases.items() if only in name}

    if (longest := max(*counts, *contexts)) > CONTEXT_LIMIT:
        raise KtliteError(f"No context is longer than {CONTEXT_LIMIT} tokens, so {longest} is too many.")
    if (chosen := FORMATS.get(weight_format.upper())) is None:
        raise KtliteError(f"There is no format {weight_format!r}. Choose from {', '.join(FORMATS)}.")
    hidden, inter, top_k = sizes or (FLASH.hidden, FLASH.inter, FLASH.top_k)
    if hidden % chosen.block or inter % chosen.block or top_k > _MOST_TOP_K:
        raise KtliteError(
            f"Experts in {chosen} need sizes that are multiples of {chosen.block}, and a top-k up to {_MOST_TOP_K}."
        )
    formats = (ExpertFormats(chosen, chosen, chosen),) * FLASH.layers
    experts = replace(FLASH, formats=formats, hidden=hidden, inter=inter, top_k=top_k)
    attention = attention_cases(counts, contexts, Layer) | attention_cases(counts, contexts, V41Layer)
    attention |= grouped_attention_cases(counts, contexts)
    in_memory = wanted(product_cases(counts, experts) | attention | linear_attention_cases(counts))
    over_link = wanted({"fetch_experts": card.fetch})
    if not (only in "pool" or in_memory or over_link):
        raise KtliteError(f"No case has {only!r} in its name. Try pool, linear, experts or attention.")
    device = choose_device(config.device if torch.cuda.is_available() or config.device != "auto" else "cpu")
    machine = read_machine(config, device)
    yield HEADINGS
    if only in "pool":
        yield from time_pools(config, machine, experts, counts)
    if machine.gpu is None:
        yield "No GPU is in use, so its kernels are not timed."
        return
    yield from card.time_cases(device, "PCIe. The limit is an upload from pinned memory", card.upload, over_link)
    yield from card.time_cases(device, f"{machine.gpu.name}. The limit is a copy", card.copy, in_memory)
