"""Plausible faults for the kernels of block-sparse attention."""

import torch

from tests.ktlite.engine.runner.faults import fault_in, wrong_pages_from, zeroed


@fault_in("select_blocks")
def the_last_channels_are_not_scored(kernel, queries, *rest):
    return kernel(zeroed(queries, ..., slice(-8, None)), *rest)


@fault_in("select_blocks")
def the_first_head_chooses_for_all(kernel, queries, *rest):
    return kernel(queries[:, :1].expand_as(queries).contiguous(), *rest)


@fault_in("select_blocks")
def wrong_keys_past_512_blocks(kernel, queries, keys, selection, tokens):
    return kernel(queries, keys, selection, wrong_pages_from(tokens, 512 * selection.block_tokens))


@fault_in("attend_blocks")
def all_heads_take_the_first_ones_blocks(kernel, queries, pages, scales, scale, chosen, *rest):
    return kernel(queries, pages, scales, scale, chosen[:, :1].expand_as(chosen).contiguous(), *rest)


@fault_in("attend_blocks")
def the_first_block_is_forced(kernel, queries, pages, scales, scale, chosen, *rest):
    return kernel(queries, pages, scales, scale, torch.cat([0 * chosen[..., :1], chosen[..., 1:]], -1), *rest)
