"""What goes where in the device's memory. A pure function of sizes, so it needs no weights and no card."""

from dataclasses import dataclass

from gpu_attention.tokens import PAGE_TOKENS
from ktlite.config import Config
from ktlite.errors import ConfigError
from ktlite.layers.family import Architecture, Numerics
from ktlite.scheduler.chunking import SHORT_TOKENS
from ktlite.scheduler.sequence import pages_for

GB = 1 << 30
TILE_TOKENS = 2048

_STAGING_SLOTS = 16
_LONGEST_CHUNK, _SHORTEST_CHUNK, _CPU_CHUNK = 32768, 512, 512
_USUAL_CONTEXT = 131072
_GPU_RESERVE = 700 << 20  # loaded kernels, graphs, the indexer's scratch, and the allocator's waste
# Shares of the free memory that the automatic choices may take from the hot experts.
_CONTEXT_SHARE, _CHUNK_SHARE = 0.1, 0.1


@dataclass(frozen=True)
class MemoryPlan:
    hot_slots: int
    staging_slots: int
    max_model_len: int
    pages: int  # with the one for padding
    snapshots: int
    chunk: int
    parts: dict[str, int]  # bytes


def plan_memory(model: Architecture, numerics: Numerics, config: Config, budget: int, on_gpu: bool) -> MemoryPlan:
    """Settings that are given are met or refused. The context, the chunk and the hot experts share what is left."""
    shape, layout, footprint = model.experts, model.state_layout(numerics), model.footprint(numerics)
    if (config.max_model_len or 0) > model.max_positions:
        raise ConfigError(f"--max-model-len {config.max_model_len} is beyond the model's own {model.max_positions}.")
    if config.gpu_experts != "auto" and config.gpu_experts > shape.per_layer:
        raise ConfigError(f"--gpu-experts {config.gpu_experts} is more than the {shape.per_layer} that a layer has.")
    snapshots = 16 + 2 * config.max_num_seqs if layout.snapshot_bytes and config.prefix_cache else 0
    fixed = {
        "dense weights": footprint.weights,
        "windows and snapshots": (config.max_num_seqs + 1) * layout.lane_bytes + snapshots * layout.snapshot_bytes,
        "reserve": _GPU_RESERVE * on_gpu,
    }
    free = budget - sum(fixed.values())
    per_token = footprint.per_chunk_token + shape.top_k * (shape.hidden + shape.inter) * numerics.activations.itemsize

    def scratch(chunk: int) -> int:
        # A batch of short prompts may be paused beside a long prompt's chunk.
        beside = min(chunk, SHORT_TOKENS) * footprint.per_chunk_token
        return chunk * per_token + beside + min(chunk, TILE_TOKENS) * footprint.per_tile_token

    def context_within(size: float) -> int:
        return (
            min(model.max_positions, (int(size) // layout.page_bytes - 1) * PAGE_TOKENS)
            if layout.page_bytes
            else model.max_positions
        )

    def cache_bytes(context: int) -> int:
        return (pages_for(context) + 1) * layout.page_bytes

    def slots(per_layer: int) -> tuple[int, int]:
        return _hot_and_staging(per_layer * shape.layers, shape.count, on_gpu or config.pcie_share not in ("auto", 0))

    def expert_bytes(per_layer: int) -> int:
        return sum(slots(per_layer)) * shape.expert_bytes

    def most_experts(size: int) -> int:
        return next((count for count in range(shape.per_layer, -1, -1) if expert_bytes(count) <= size), -1)

    # First the least that each setting could mean.
    experts = 0 if config.gpu_experts == "auto" else config.gpu_experts
    context = config.max_model_len or min(model.max_positions, 4096)
    chunk = config.prefill_chunk if config.prefill_chunk != "auto" else _SHORTEST_CHUNK if on_gpu else _CPU_CHUNK
    spare = free - expert_bytes(experts) - cache_bytes(context) - scratch(min(chunk, context))
    if spare < 0:
        if (fitting := most_experts(spare + expert_bytes(experts))) >= 0:
            remedy = f"--gpu-experts {fitting} would fit."
        elif (longest := context_within(free - expert_bytes(0) - scratch(chunk))) >= PAGE_TOKENS:
            remedy = f"--max-model-len {longest} would fit, with --gpu-experts 0."
        else:
            remedy = "Free some memory, or lower --prefill-chunk and --max-num-seqs."
        kind = "GPU memory" if on_gpu else "RAM beside the experts"
        raise ConfigError(
            f"These settings need {(budget - spare) / GB:.1f} GB of {kind}, and {budget / GB:.1f} GB is free. {remedy}"
        )

    competing = config.gpu_experts == "auto"
    if config.max_model_len is None:
        usual = min(_USUAL_CONTEXT, context_within(spare / 2))
        longer = max(context, usual, context_within(spare * (_CONTEXT_SHARE if competing else 0.5)))
        spare, context = spare - cache_bytes(longer) + cache_bytes(context), longer
    if config.prefill_chunk == "auto" and on_gpu:
        room = scratch(chunk) + spare * (_CHUNK_SHARE if competing else 1)
        chunk = next(size for size in range(_LONGEST_CHUNK, 0, -_SHORTEST_CHUNK) if scratch(size) <= room)
    chunk = min(chunk, pages_for(context) * PAGE_TOKENS)
    spare = free - cache_bytes(context) - scratch(chunk)
    if competing and on_gpu:
        experts = max(most_experts(spare), 0)
    spare -= expert_bytes(experts)
    # Without a GPU the rest of the machine needs the RAM too.
    extra_pages = max(spare, 0) // (1 if on_gpu else 4) // max(layout.page_bytes, 1)
    pages = 1 + pages_for(context) + min(extra_pages, config.max_num_seqs * pages_for(min(context, _USUAL_CONTEXT)))

    parts = {"hot experts": expert_bytes(experts), "cache": pages * layout.page_bytes, "prefill": scratch(chunk)}
    return MemoryPlan(*slots(experts), context, pages, snapshots, chunk, fixed | parts)


def _hot_and_staging(slots: int, experts: int, uploads: bool) -> tuple[int, int]:
    """The staging slots count among those asked for, unless that would take a large part of them."""
    if slots == experts or not uploads:
        return slots, 0
    return (slots - _STAGING_SLOTS if slots >= 8 * _STAGING_SLOTS else slots), _STAGING_SLOTS
