"""Before the first request: prove the chosen kernels on this hardware, in the variants that this model uses.

A short prompt and a few steps run on the model's own weights. What only long contexts reach is left to each kernel's
examples, which bring their own pages.
"""

import torch

from gpu_attention.tokens import PADDING_LANE, PAGE_TOKENS
from ktlite.engine.runner.decode import exhaust
from ktlite.engine.runner.expert_check import check_experts, run_expert_tiles
from ktlite.engine.runner.inputs import Feed
from ktlite.engine.runner.kernel_checker import CHECKED_PAGES, NOT_FINITE, KernelChecker
from ktlite.engine.runner.prefill import SCORED_ROWS, Chunk
from ktlite.engine.runner.runner import Runner
from ktlite.engine.runner.sampler import Draw
from ktlite.errors import KtliteError
from ktlite.messages import Sampling

_LANE = PADDING_LANE + 1
_SHORT_PROMPT = 24


def check_kernels(runner: Runner, checker: KernelChecker, dtype: torch.dtype) -> None:
    """Prefills, decodes, draws and drafts, on pages that no sequence holds yet. Call it before graphs are captured."""
    # NVIDIA's containers turn TF32 on, with which the twins would be coarser than the kernels.
    torch.set_float32_matmul_precision("highest")
    pages = min(CHECKED_PAGES - 1, len(runner.state.pages) - 1, runner.state.page_table.shape[1])
    runner.map_pages(_LANE, 0, range(1, 1 + pages))

    # A GPU has kernels and tiles for each size of step and prompt, and a CPU only for one, few and many tokens.
    on_gpu = runner.state.pages.is_cuda
    step_sizes = [size for size in runner.decoder.sizes if on_gpu or size in (1, 4, runner.decoder.sizes[-1])]

    with checker.comparing():
        check_experts(runner.experts, dtype, checker.is_dry)
        run_expert_tiles(runner.experts, checker.kernels, dtype)
        _prefill(runner, _SHORT_PROMPT)
        position = _SHORT_PROMPT
        for size in reversed(step_sizes):
            runner.decoder.start([Feed(_LANE, position, _ids(runner, position, position + size))]).record.wait()
            position += size
        (sample,) = runner.sampler.start([Draw(_LANE, Sampling(temperature=0), (0, 0))])()
        if not sample.finite:
            raise KtliteError(NOT_FINITE)
        if runner.drafting:
            runner.drafting.start([(_LANE, position, 0)], (runner.decoder.inputs.table, runner.sampler.drawn))()
    runner.experts.decode.recover()
    if on_gpu:
        with checker.comparing(long=True):
            _prefill(runner, PAGE_TOKENS)
            _prefill(runner, min(runner.prefiller.tile_tokens, pages * PAGE_TOKENS))
    runner.map_pages(_LANE, 0, [0] * pages)


def _prefill(runner: Runner, length: int) -> None:
    prefiller = runner.prefiller
    for start in range(0, length, prefiller.tile_tokens):
        ids = _ids(runner, start, min(start + prefiller.tile_tokens, length))
        # So far from a prompt's end, its routing teaches the placement nothing.
        (hidden,) = exhaust(prefiller.forward([Chunk(_LANE, start, ids, following=1 << 30)]))
        prefiller.logits(hidden[:SCORED_ROWS])


def _ids(runner: Runner, start: int, end: int) -> list[int]:
    """Scattered over the first half of the vocabulary. At its end are tokens that were never trained."""
    half = runner.sampler.logits.shape[1] // 2
    return [7919 * position % half for position in range(start, end)]
