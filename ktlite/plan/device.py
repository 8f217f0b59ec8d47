"""The device's memory: the context, the prefill chunk and the hot experts share what the dense weights leave."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_attention.experts.tiles import BLOCK_PAIRS, BLOCKS_AT_ONCE
from gpu_attention.tokens import PAGE_TOKENS, pages_for
from ktlite.config import Config
from ktlite.errors import ConfigError
from ktlite.family.contract import Architecture, Numerics
from ktlite.family.state import StateLayout
from ktlite.plan.machine import CUDA_RUNTIME, GB, Gpu

TILE_TOKENS = 2048
SHORT_TOKENS = 2048  # a prompt with no more than this left to compute runs beside a long one, not behind it

_STAGING_SLOTS = 16
_SPARE_SNAPSHOTS = 16
_PROMPT_SNAPSHOTS = 3  # its system text, its turn and its end
_SHORTEST_CHUNK = 512
_LONGEST_CHUNK = 32768
_SHORTEST_CONTEXT = 4096
_USUAL_CONTEXT = 131072
_MAPPED_BYTES_A_BYTE = 512  # the GPU's page tables take 2 MiB for each GiB of pinned host memory
_GPU_RESERVE = 600 << 20  # the graphs' and the indexer's scratch, logits, and the allocator's waste
# Shares of the free memory that the automatic choices may take from the hot experts.
_CONTEXT_SHARE = 0.05
_CHUNK_SHARE = 0.15
# Further conversations may take a share of what the hot experts have beyond a size at which each still gains many hits.
_CONVERSATIONS_SHARE = 0.1
_PRECIOUS_EXPERTS = 32 * GB


@dataclass(frozen=True)
class PrefillScratch:
    """In bytes. The experts' kernels keep only some blocks' activations, so a long chunk's room for all is to spare."""

    per_token: int
    activations_per_token: int  # a part of that
    blocks: int

    def spare(self, tokens: int, unused_tokens: int) -> int:
        """What a chunk of `tokens` leaves, if it has room for `unused_tokens` more."""
        return unused_tokens * self.per_token + max(tokens * self.activations_per_token - self.blocks, 0)


@dataclass(frozen=True)
class MemoryPlan:
    budget: int
    gpu_experts: int
    most_gpu_experts: int  # that fit beside this context, with the shortest chunk that the config allows
    class_slots: tuple[int, ...]  # the hot slots of each size class
    staging_slots: int
    max_model_len: int
    pages: int  # with the one for padding
    snapshots: int
    chunk: int
    scratch: PrefillScratch
    parts: dict[str, int]  # bytes

    @property
    def hot_slots(self) -> int:
        return sum(self.class_slots)

    @property
    def cache_tokens(self) -> int:
        return (self.pages - 1) * PAGE_TOKENS

    @property
    def total(self) -> int:
        return sum(self.parts.values())


class SlotCounts(NamedTuple):
    hot: tuple[int, ...]  # of each size class
    staging: int


@dataclass(frozen=True)
class Choice:
    experts: int  # slots for each layer
    context: int
    chunk: int


class DeviceSizes:
    """The bytes that each choice takes."""

    def __init__(
        self, model: Architecture, numerics: Numerics, config: Config, gpu: Gpu | None, widths: tuple[int, ...]
    ) -> None:
        on_gpu = gpu is not None
        self.shape = model.experts.in_slices(widths)
        self.max_positions = model.max_positions
        self.on_gpu = on_gpu
        self.asked_cache = None if config.cache_tokens == "auto" else config.cache_tokens  # tokens
        self.most_context = min(self.max_positions, self.asked_cache or self.max_positions)
        self._footprint = model.footprint(numerics)
        self.embedding_in_ram = self._footprint.embedding if gpu and gpu.reads_ram else 0
        layout = model.state_layout(numerics)
        self.page_bytes = layout.page_bytes
        self.snapshots = _snapshot_slots(layout, config, on_gpu)
        self._windows = (config.max_num_seqs + 1) * layout.lane_bytes + self.snapshots * layout.snapshot_bytes
        pair_bytes = (self.shape.hidden + self.shape.inter) * numerics.activations.itemsize
        self.scratch = PrefillScratch(
            per_token=self._footprint.per_chunk_token + self.shape.top_k * pair_bytes,
            activations_per_token=self.shape.top_k * self.shape.inter * numerics.activations.itemsize,
            blocks=BLOCKS_AT_ONCE * BLOCK_PAIRS * pair_bytes,
        )
        self._uploads = on_gpu or config.pcie_share not in ("auto", 0)

    def parts(self, choice: Choice, extra_pages: int = 0) -> dict[str, int]:
        pinned = self.shape.total_bytes + self.embedding_in_ram if self.on_gpu else 0
        return {
            "dense weights": self._footprint.weights - self.embedding_in_ram,
            "hot experts": self.shape.slot_bytes(*self.slots(choice.experts)),
            "cache": (self.pages(choice) + extra_pages) * self.page_bytes,
            "windows and snapshots": self._windows,
            "prefill": self._scratch(_usable_chunk(choice)),
            "page tables": pinned // _MAPPED_BYTES_A_BYTE,
            "CUDA itself": CUDA_RUNTIME if self.on_gpu else 0,
            "reserve": _GPU_RESERVE if self.on_gpu else 0,
        }

    def total(self, choice: Choice) -> int:
        return sum(self.parts(choice).values())

    def pages(self, choice: Choice) -> int:
        """With the one for padding."""
        return 1 + pages_for(self.asked_cache or choice.context)

    def slots(self, per_layer: int) -> SlotCounts:
        """Each size class gets that many for each of its layers, or as many as a layer has experts."""
        counts = self.shape.layer_counts
        hot = [sum(min(per_layer, counts[layer]) for layer in each.layers) for each in self.shape.classes]
        if per_layer == self.shape.per_layer or not self._uploads:
            return SlotCounts(tuple(hot), 0)
        # The staging slots count among those asked for, unless they would be a large part.
        if max(hot) >= 8 * _STAGING_SLOTS:
            hot[hot.index(max(hot))] -= _STAGING_SLOTS
        return SlotCounts(tuple(hot), _STAGING_SLOTS)

    def least_total(self, config: Config) -> int:
        return self.total(_least_choice(self, config))

    def most_experts(self, choice: Choice, limit: float) -> int | None:
        return self._last_fit(range(self.shape.per_layer + 1), lambda count: replace(choice, experts=count), limit)

    def longest_context(self, choice: Choice, limit: float) -> int | None:
        lengths = [*range(PAGE_TOKENS, self.most_context, PAGE_TOKENS), self.most_context]
        return self._last_fit(lengths, lambda length: replace(choice, context=length), limit)

    def longest_chunk(self, choice: Choice, limit: float) -> int | None:
        lengths = range(_SHORTEST_CHUNK, _LONGEST_CHUNK + 1, _SHORTEST_CHUNK)
        return self._last_fit(lengths, lambda length: replace(choice, chunk=length), limit)

    def _last_fit(self, values: range | list[int], choose: Callable[[int], Choice], limit: float) -> int | None:
        return next((value for value in reversed(values) if self.total(choose(value)) <= limit), None)

    def _scratch(self, chunk: int) -> int:
        # A batch of short prompts may be paused beside a long prompt's chunk.
        paused = min(chunk, SHORT_TOKENS) * self._footprint.per_chunk_token
        return paused + chunk * self.scratch.per_token + min(chunk, TILE_TOKENS) * self._footprint.per_tile_token


def plan_device(sizes: DeviceSizes, config: Config, budget: int, experts_first: bool = False) -> MemoryPlan:
    """With `experts_first`, no hot expert makes way for further conversations."""
    least = _least_choice(sizes, config)
    if sizes.total(least) > budget:
        kind = "GPU memory" if sizes.on_gpu else "RAM beside the cold experts"
        problem = f"These settings need {sizes.total(least) / GB:.1f} GB of {kind}, and {budget / GB:.1f} GB is free."
        raise ConfigError(f"{problem} {_remedy(sizes, least, budget)}")
    choice = _grow(sizes, config, least, budget)
    if sizes.on_gpu and config.gpu_experts == "auto" and not sizes.asked_cache and not experts_first:
        choice = _make_room_for_conversations(sizes, config, choice, budget)
    # Without a GPU the rest of the machine needs the RAM too.
    left = (budget - sizes.total(choice)) // (1 if sizes.on_gpu else 4)
    useful_pages = 0 if sizes.asked_cache else config.max_num_seqs * _conversation_pages(choice)
    extra_pages = min(left // max(sizes.page_bytes, 1), useful_pages)
    return MemoryPlan(
        budget,
        choice.experts,
        sizes.most_experts(replace(choice, chunk=least.chunk), budget) or 0,
        *sizes.slots(choice.experts),
        max_model_len=choice.context,
        pages=sizes.pages(choice) + extra_pages,
        snapshots=sizes.snapshots,
        chunk=_usable_chunk(choice),
        scratch=sizes.scratch,
        parts=sizes.parts(choice, extra_pages),
    )


def _snapshot_slots(layout: StateLayout, config: Config, on_gpu: bool) -> int:
    """Fewer if they are costly, but each reply holds one while it runs, and a prompt needs some beside those."""
    if not layout.snapshot_bytes or not config.prefix_cache:
        return 0
    ample = _SPARE_SNAPSHOTS + 2 * config.max_num_seqs
    per_sequence = 1 if on_gpu else 2  # a GPU moves a conversation's turn to RAM, and a CPU has no tier below
    return max(ample // layout.snapshot_cost, per_sequence * config.max_num_seqs + _PROMPT_SNAPSHOTS)


def _conversation_pages(choice: Choice) -> int:
    return pages_for(min(choice.context, _USUAL_CONTEXT))


def _usable_chunk(choice: Choice) -> int:
    return min(choice.chunk, pages_for(choice.context) * PAGE_TOKENS)


def _least_choice(sizes: DeviceSizes, config: Config) -> Choice:
    """What was asked for, and the least that each automatic setting could mean."""
    least = Choice(
        0 if config.gpu_experts == "auto" else config.gpu_experts,
        config.max_model_len or min(sizes.most_context, _SHORTEST_CONTEXT),
        _SHORTEST_CHUNK if config.prefill_chunk == "auto" else config.prefill_chunk,
    )
    if least.context > sizes.max_positions:
        raise ConfigError(f"--max-model-len {least.context} is beyond the model's own {sizes.max_positions}.")
    if least.context > sizes.most_context:
        raise ConfigError(
            f"--cache-tokens {sizes.asked_cache} cannot hold one request of --max-model-len {least.context}. "
            f"Use --cache-tokens {least.context}, or lower --max-model-len."
        )
    if least.experts > sizes.shape.per_layer:
        raise ConfigError(f"--gpu-experts {least.experts} is more than the {sizes.shape.per_layer} that a layer has.")
    return least


def _grow(sizes: DeviceSizes, config: Config, choice: Choice, budget: int) -> Choice:
    """The context and then the chunk take a small share, or more if the experts have no use for it."""
    experts_grow = config.gpu_experts == "auto" and sizes.on_gpu
    most_wanted = sizes.shape.per_layer if experts_grow else choice.experts

    def limit(share_of_free: float, share_of_unwanted: float) -> float:
        taken = sizes.total(choice)
        with_experts = sizes.total(replace(choice, experts=most_wanted))
        unwanted = budget - max(with_experts, taken)
        return taken + max(share_of_free * (budget - taken), share_of_unwanted * unwanted)

    if config.max_model_len is None:
        usual = min(sizes.longest_context(choice, limit(0.5, 0.5)) or 0, _USUAL_CONTEXT)
        choice = replace(choice, context=max(usual, sizes.longest_context(choice, limit(_CONTEXT_SHARE, 0.5)) or 0))
    if config.prefill_chunk == "auto" and sizes.on_gpu:
        choice = replace(choice, chunk=sizes.longest_chunk(choice, limit(_CHUNK_SHARE, 1)) or choice.chunk)
    return replace(choice, experts=sizes.most_experts(choice, budget) or 0) if experts_grow else choice


def _make_room_for_conversations(sizes: DeviceSizes, config: Config, choice: Choice, budget: int) -> Choice:
    """With fewer hot experts, if a few buy whole further conversations. A card that holds all keeps them."""
    if choice.experts == sizes.shape.per_layer or not sizes.page_bytes:
        return choice
    conversation = _conversation_pages(choice) * sizes.page_bytes
    parts = sizes.parts(choice)
    affordable = _CONVERSATIONS_SHARE * max(parts["hot experts"] - _PRECIOUS_EXPERTS, 0)
    fewest = choice.experts - int(affordable * sizes.shape.per_layer / sizes.shape.total_bytes)
    room = budget - sizes.total(replace(choice, experts=fewest))
    further = min(room // conversation, config.max_num_seqs - parts["cache"] // conversation)
    if further <= 0:
        return choice
    return replace(choice, experts=sizes.most_experts(choice, budget - further * conversation) or fewest)


def _remedy(sizes: DeviceSizes, asked: Choice, budget: int) -> str:
    if (most := sizes.most_experts(asked, budget)) is not None:
        return f"--gpu-experts {most} would fit."
    fewest = replace(asked, experts=0)
    beside = ", with --gpu-experts 0" if asked.experts else ""
    if chunk := sizes.longest_chunk(fewest, budget):
        return f"--prefill-chunk {chunk} would fit{beside}."
    if sizes.asked_cache:
        pages = pages_for(sizes.asked_cache) + (budget - sizes.total(fewest)) // max(sizes.page_bytes, 1)
        if (tokens := pages * PAGE_TOKENS) >= asked.context:
            return f"--cache-tokens {tokens} would fit{beside}."
        if tokens > 0:
            return f"--cache-tokens {tokens} and --max-model-len {tokens} would fit{beside}."
    if context := sizes.longest_context(fewest, budget):
        return f"--max-model-len {context} would fit{beside}."
    shortest = Choice(0, PAGE_TOKENS, PAGE_TOKENS)
    lacking = sizes.total(shortest) - (sizes.pages(shortest) - 2) * sizes.page_bytes - budget  # one page, and padding
    if lacking <= 0:
        return "Lower --prefill-chunk and --max-model-len."
    parts = sizes.parts(shortest)
    if lacking < parts["windows and snapshots"]:
        return f"Even the shortest context takes {lacking / GB:.1f} GB more memory. Free some, or lower --max-num-seqs."
    return (
        f"No settings would fit: the dense weights alone take {parts['dense weights'] / GB:.1f} GB. "
        f"Free {lacking / GB:.1f} GB, or take a release with smaller ones."
    )
