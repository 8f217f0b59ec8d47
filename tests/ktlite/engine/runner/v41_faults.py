"""Plausible faults in the kernels that only DeepSeek-V4.1 calls."""

from dataclasses import replace

import torch

from gpu_attention.attention.top_entries import SEGMENT
from tests.ktlite.engine.runner.faults import fault_in, wrong_pages_from, zeroed

KERNELS = ("pool_pairs", "store_entries", "selected_attention", "select_candidates", "select_among_candidates")
KERNELS += ("hash_ngrams", "post_rows", "collect_rows", "unpack_rows", "add_engram")


@fault_in("pool_pairs")
def an_open_pair_is_forgotten(kernel, fresh, ring, *rest):
    return kernel(fresh, torch.zeros_like(ring), *rest)


@fault_in("store_entries")
def keys_without_their_norms_weights(kernel, latents, raw_keys, norm, *rest):
    kernel(latents, raw_keys, replace(norm, weight=torch.ones_like(norm.weight)), *rest)


@fault_in("store_entries")
def an_entrys_last_block_is_lost(kernel, latents, *rest):
    kernel(zeroed(latents, ..., slice(-16, None)), *rest)


@fault_in("selected_attention")
def entries_share_their_first_scale(kernel, queries, memory, *rest):
    if memory.entries is not None:
        entries = memory.entries.clone()
        first = queries.shape[2] // 2
        entries[..., first + 1] = entries[..., first]
        memory = replace(memory, entries=entries)
    return kernel(queries, memory, *rest)


@fault_in("selected_attention")
def the_window_is_one_row_short(kernel, queries, memory, *rest):
    return kernel(queries, replace(memory, window=memory.window - 1), *rest)


@fault_in("select_candidates")
def wrong_blocks_past_their_first_shortlist(kernel, queries, weights, keys, frequencies, tokens, *sizes):
    selected, _ = kernel(queries, weights, keys, frequencies, tokens, *sizes)
    _, blocks = kernel(queries, weights, keys, frequencies, wrong_pages_from(tokens, SEGMENT * sizes[-1]), *sizes)
    return selected, blocks


@fault_in("select_candidates")
def prefill_keeps_the_first_blocks(kernel, queries, *rest):
    selected, blocks = kernel(queries, *rest)
    if len(queries) > 16:
        blocks = torch.arange(blocks.shape[1], dtype=blocks.dtype, device=blocks.device).where(blocks >= 0, -1)
    return selected, blocks


@fault_in("select_among_candidates")
def half_of_the_list_is_not_looked_up(kernel, queries, weights, keys, frequencies, tokens, top_k, blocks, size):
    first = torch.arange(blocks.shape[1], dtype=blocks.dtype, device=blocks.device)
    blocks = blocks.where((first >= len(first) // 2) | (blocks < 0), first)
    return kernel(queries, weights, keys, frequencies, tokens, top_k, blocks, size)


@fault_in("hash_ngrams")
def the_history_is_forgotten(kernel, ids, history, *rest):
    return kernel(ids, torch.zeros_like(history), *rest)


@fault_in("post_rows")
def rows_of_32_bits(kernel, rows, bell):
    kernel(rows.int().long(), bell)


@fault_in("collect_rows")
def faults_are_not_passed_on(kernel, bell, *rest):
    return kernel(replace(bell, faults=bell.faults.new_zeros(bell.faults.shape, pin_memory=bell.state.is_cuda)), *rest)


@fault_in("unpack_rows")
def the_first_scale_serves_all_rows(kernel, records, width, dtype):
    records = records.clone()
    records[..., width:] = records[0, 0, width].item()
    return kernel(records, width, dtype)


@fault_in("add_engram")
def every_stream_has_the_first_weight(kernel, streams, update, looked_up, weight, eps):
    return kernel(streams, update, looked_up, weight[:1].repeat(4, 1), eps)
