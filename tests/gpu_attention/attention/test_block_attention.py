import pytest
import torch

from gpu_attention.attention.block_attention import attend_blocks, attend_blocks_twin, random_choice
from gpu_attention.attention.block_prefill import attend_by_block
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.tokens import PAGE_TOKENS
from tests.gpu_attention.attention import test_paged_attention
from tests.gpu_attention.attention.test_paged_attention import FP8, LONG, M3, ODD
from tests.gpu_attention.batches import BF16, DEVICE, F32, assert_near, on_gpu


def make_case(shape, runs, dtype, stored, block_tokens, top_k):
    queries, pages, scales, scale, tokens = test_paged_attention.make_case(shape, runs, dtype, stored)[:5]
    chosen = random_choice(RandomInputs(torch.device(DEVICE)), tokens, shape[1], top_k, block_tokens)
    return queries, pages, scales, scale, chosen, block_tokens, tokens


@pytest.mark.parametrize(
    "case",
    [
        (ODD, [(0, 1), (94, 98), (700, 702)], F32, F32, 32, 3),
        (ODD, [(700, 701)], BF16, FP8, 128, 3),
        ((2, 1, 16), [(10, 28)], BF16, BF16, 4, 5),
        (ODD, [(40, 60)], F32, F32, 32, 2),  # in which all blocks are chosen
        *[
            on_gpu((M3, runs, BF16, stored, 128, 16))
            for runs in ([(40_000, 40_001)], LONG, [(2040, 2060)], [(1000, 2500)], [(30_000, 31_000)])
            for stored in (BF16, FP8)
        ],
        on_gpu((M3, [(3000, 3300)], F32, F32, 32, 16)),
    ],
)
def test_matches_its_twin(case):
    arguments = make_case(*case)
    assert_near(attend_blocks(*arguments), attend_blocks_twin(*arguments), case[2] == BF16 and 8e-3)


@pytest.mark.parametrize("case", [(ODD, [(50, 85)], BF16, FP8, 32, 3), ((2, 1, 16), [(250, 270)], BF16, BF16, 128, 2)])
def test_block_by_block(case):
    arguments = make_case(*case)
    assert_near(attend_by_block(*arguments), attend_blocks_twin(*arguments), 8e-3)


@pytest.mark.parametrize("attend", [attend_blocks, attend_blocks_twin])
def test_only_the_chosen_blocks_of_each_head_are_read(attend):
    arguments = _, pages, _, _, chosen, _, tokens = make_case(ODD, [(600, 601)], F32, F32, 32, 3)
    expected = attend_blocks_twin(*arguments)
    by_head = pages.view(len(pages), PAGE_TOKENS, 2, 2, -1)
    for head, blocks in enumerate(chosen[0].tolist()):
        for position in range(0, 600, 32):
            if position // 32 not in blocks:
                page = tokens.page_table[1, position // PAGE_TOKENS]
                by_head[page, position % PAGE_TOKENS :][:32, :, head] = torch.nan
    assert_near(attend(*arguments), expected)
