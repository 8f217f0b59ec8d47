from dataclasses import replace

import pytest
import torch

from gpu_attention.attention.scaled_rows import fp4_row, fp8_row, store_fp4_rows, store_fp8_rows
from gpu_attention.attention.selected_attention import selected_attention, selected_attention_twin
from gpu_attention.attention.sparse_attention import Memory
from gpu_attention.attention.top_entries import top_entries_twin
from tests.gpu_attention.attention.test_sparse_attention import FLASH, LONG, SHORT, Shape
from tests.gpu_attention.batches import (
    BF16,
    F32,
    PACKED,
    assert_near,
    assert_only_nan,
    frequencies_for,
    make_tokens,
    normal,
    on_gpu,
    pages_of,
    ring_of,
)

ODD = Shape(heads=3, width=96, rotary=48, window=20, selected=6)  # RoPE spans two parts, of which one is half empty


def make_case(shape, runs, ratio, activations, dtype):
    tokens = make_tokens(runs)
    packed = dtype == PACKED

    def rows_of(store, size):
        def rows(count):
            blocks = normal(count, shape.width // 16, 16)
            stored = store((blocks * torch.rand_like(blocks[..., :1]) * 2).flatten(1), dtype)
            stored[:, size if packed else shape.width :] = 255  # padding is never written
            return stored

        return rows

    window_rows = rows_of(store_fp8_rows, shape.width * 33 // 32)
    ring = ring_of(tokens, shape.window + 12, fp8_row(shape.width, packed), shape.window - 1, window_rows)
    memory = Memory(shape.window, window_rows(len(tokens)), ring)
    if ratio:
        entries = pages_of(tokens, ratio, fp4_row(shape.width, packed), rows_of(store_fp4_rows, shape.width * 9 // 16))
        scores = normal(len(tokens), tokens.longest // ratio + 1)
        selected = top_entries_twin(scores, (tokens.positions + 1) // ratio, shape.selected)
        memory = replace(memory, entries=entries, selected=selected)
    queries = normal(len(tokens), shape.heads, shape.width, dtype=activations)
    return queries, memory, 2 * normal(1, shape.heads)[0], frequencies_for(shape.rotary), tokens


@pytest.mark.parametrize(
    ("shape", "runs", "ratio", "activations", "dtype"),
    [
        (ODD, SHORT, 0, F32, F32),
        (ODD, SHORT, 2, F32, PACKED),
        (ODD._replace(selected=40), [(14, 31)], 1, F32, F32),
        (ODD._replace(width=128, selected=40), [(70, 71)], 1, BF16, PACKED),
        on_gpu(ODD, SHORT, 2, BF16, PACKED),
        on_gpu(FLASH, LONG, 1, F32, F32),
        *[on_gpu(FLASH, runs, ratio, BF16, PACKED) for runs in (LONG, [(401, 800)]) for ratio in (0, 1, 2)],
    ],
)
def test_matches_its_twin(shape, runs, ratio, activations, dtype):
    case = make_case(shape, runs, ratio, activations, dtype)
    assert_near(selected_attention(*case), selected_attention_twin(*case))


def test_drafts_see_their_whole_run():
    queries, memory, *rest = make_case(ODD, [(1, 3), (300, 302)], 0, F32, F32)
    ahead = replace(memory, sees_ahead=True)
    assert_near(selected_attention(queries, ahead, *rest), selected_attention_twin(queries, ahead, *rest))


@pytest.mark.gpu
def test_the_prefill_tile_of_other_cards(monkeypatch):
    monkeypatch.setattr("gpu_attention.attention.sparse_attention.capability", lambda: 120)
    case = make_case(FLASH, [(2001, 2400)], 2, BF16, PACKED)
    assert_near(selected_attention(*case), selected_attention_twin(*case))


def test_nan_stays_with_its_token():
    queries, memory, *rest = make_case(ODD, [(7, 9)], 0, F32, F32)
    memory.fresh[1, 3] = torch.nan
    assert_only_nan(selected_attention(queries, memory, *rest), 1)
