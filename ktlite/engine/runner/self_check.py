"""Before the first request: prove the chosen kernels on this hardware, with this model's own weights."""

import torch

from gpu_attention.tokens import PADDING_LANE, PAGE_TOKENS
from ktlite.engine.runner.decode import exhaust
from ktlite.engine.runner.expert_check import check_experts, run_expert_tiles
from ktlite.engine.runner.inputs import Feed
from ktlite.engine.runner.prefill import SCORED_ROWS, Chunk
from ktlite.engine.runner.runner import Runner
from ktlite.engine.runner.sampler import Draw
from ktlite.engine.runner.watch import CHECKED_PAGES, Watch
from ktlite.errors import KtliteError
from ktlite.messages import Sampling

_LANE = PADDING_LANE + 1
_LEAD_IN = 17 * PAGE_TOKENS - 8  # the indexer must choose from here on, and a page ends among the compared tokens
_PREFILLED = 24


def check_kernels(runner: Runner, watch: Watch, dtype: torch.dtype) -> None:
    """Prefills, decodes, draws and drafts, on pages that no sequence holds yet. Call it before graphs are captured."""
    check_experts(runner.experts, dtype)
    pages = min(CHECKED_PAGES - 1, runner.state.page_table.shape[1])
    runner.map_pages(_LANE, 0, range(1, 1 + pages))
    vocabulary, position = runner.sampler.logits.shape[1], 0

    def ids(count: int) -> list[int]:
        return [7919 * token % vocabulary for token in range(position, position + count)]

    def prefill(count: int) -> int:
        for first in range(0, count, runner.prefiller.tile_tokens):
            part = ids(count)[first : first + runner.prefiller.tile_tokens]
            (hidden,) = exhaust(runner.prefiller.forward([Chunk(_LANE, position + first, part, following=1 << 30)]))
            runner.prefiller.logits(hidden[:SCORED_ROWS])
        return count

    # Without a GPU attention runs on the twins, and a long prompt would only delay the start.
    if runner.state.pages.is_cuda and pages * PAGE_TOKENS > _LEAD_IN + 2 * _PREFILLED:
        with watch.comparing(long=True):
            position += prefill(_LEAD_IN)
    with watch.comparing():
        run_expert_tiles(runner.experts, watch.kernels, dtype)
        position += prefill(_PREFILLED)
        widest = runner.decoder.sizes[-1]
        for count in sorted({widest, min(widest, 4), 1}, reverse=True):
            runner.decoder.start([Feed(_LANE, position, ids(count))]).record.wait()
            position += count
        (sample,) = runner.sampler.start([Draw(_LANE, Sampling(temperature=0), (0, 0))])()
        if runner.drafting and sample.finite:
            runner.drafting.start([(_LANE, position, 0)], (runner.decoder.inputs.table, runner.sampler.drawn))()
    runner.experts.decode.recover()
    runner.map_pages(_LANE, 0, [0] * pages)
    if not sample.finite:
        raise KtliteError("The model gives NaN or infinity on its first token. `--debug-numerics` names where.")
