"""Plausible faults for each kernel. A fault takes the right kernel and the call's arguments, and runs in its place."""

from collections import defaultdict
from dataclasses import replace

import torch

from gpu_attention.attention.top_entries import SEGMENT
from gpu_attention.tokens import PAGE_TOKENS

FAULTS = defaultdict(list)  # by kernel


def fault_in(name):
    return lambda fault: FAULTS[name].append(fault) or fault


def zeroed(tensor, *index):
    tensor = tensor.clone()
    tensor[index] = 0
    return tensor


def wrong_pages_from(tokens, position):
    return replace(tokens, page_table=zeroed(tokens.page_table, ..., slice(position // PAGE_TOKENS, None)))


@fault_in("select_entries")
def no_relu(kernel, queries, weights, *rest):
    """relu(x) - relu(-x) is x."""
    return kernel(torch.cat([queries, -queries], 1), torch.cat([weights, -weights], 1), *rest)


@fault_in("select_entries")
def half_the_heads(kernel, queries, weights, *rest):
    return kernel(queries, zeroed(weights, ..., slice(weights.shape[1] // 2, None)), *rest)


@fault_in("select_entries")
def one_head_less_in_decode(kernel, queries, weights, *rest):
    return kernel(queries, weights if len(queries) > 16 else zeroed(weights, ..., -1), *rest)


@fault_in("select_entries")
def a_wrong_third_shortlist(kernel, queries, weights, keys, frequencies, tokens, *rest):
    return kernel(queries, weights, keys, frequencies, wrong_pages_from(tokens, 2 * SEGMENT * 4), *rest)


@fault_in("sparse_attention")
def the_last_chosen_entry_is_the_first(kernel, queries, memory, *rest):
    if memory.selected is not None:
        memory = replace(memory, selected=torch.cat([memory.selected[:, :-1], memory.selected[:, :1]], 1))
    return kernel(queries, memory, *rest)


@fault_in("sparse_attention")
def wrong_entries_past_100k_tokens(kernel, queries, memory, sinks, eps, frequencies, tokens):
    return kernel(queries, memory, sinks, eps, frequencies, wrong_pages_from(tokens, 100_000))


@fault_in("sparse_attention")
def no_sinks(kernel, queries, memory, sinks, *rest):
    return kernel(queries, memory, sinks - 100, *rest)


@fault_in("sparse_attention")
def drafts_do_not_see_ahead(kernel, queries, memory, *rest):
    return kernel(queries, replace(memory, sees_ahead=False), *rest)


@fault_in("paged_attention")
def wrong_keys_past_4k_tokens(kernel, queries, pages, scales, scale, tokens, *rest):
    table = tokens.page_table.clone()
    table[:, 32:33] = 0
    return kernel(queries, pages, scales, scale, replace(tokens, page_table=table), *rest)


@fault_in("store_heads")
def the_slowest_pair_does_not_rotate(kernel, heads, transform, *rest):
    """Only late positions show it."""
    return kernel(heads, replace(transform, frequencies=zeroed(transform.frequencies, -1)), *rest)


@fault_in("window_rows")
def positions_of_16_bits(kernel, x, norm, eps, frequencies, tokens, *rest):
    return kernel(x, norm, eps, frequencies, replace(tokens, positions=tokens.positions % 65536), *rest)


@fault_in("compress")
def long_blocks_forget_the_ring(kernel, fresh, ring, weights, *rest):
    kernel(fresh, torch.zeros_like(ring) if len(weights.position_bias) == 128 else ring, weights, *rest)


@fault_in("compress")
def keys_without_rope(kernel, fresh, ring, weights, frequencies, *rest):
    kernel(fresh, ring, weights, torch.zeros_like(frequencies) if weights.makes_keys else frequencies, *rest)


@fault_in("compress")
def nothing_written(kernel, *arguments):
    pass


@fault_in("remember")
def a_long_run_is_kept_from_its_start(kernel, ring, fresh, tokens):
    kernel(ring, fresh if len(fresh) <= max(ring.shape[1], 24) else fresh.flip(0), tokens)


@fault_in("hyper_connect")
def a_transposed_mix(kernel, streams, update, weights):
    if streams.gates is not None:
        write, mix = streams.gates.tensor_split([4], 1)
        streams = streams._replace(gates=torch.cat([write, mix.unflatten(1, (4, 4)).mT.flatten(1)], 1))
    return kernel(streams, update, weights)


@fault_in("hyper_connect")
def one_round_of_sinkhorn(kernel, streams, update, weights):
    return kernel(streams, update, replace(weights, sinkhorn_rounds=1))


@fault_in("rms_norm")
def three_percent_off(kernel, *arguments):
    return 1.03 * kernel(*arguments)


@fault_in("rms_norm")
def nan(kernel, *arguments):
    return torch.nan * kernel(*arguments)


@fault_in("add_rms_norm")
def no_multiplier(kernel, residual, update, multiplier, *rest):
    return kernel(residual, update, 1.0, *rest)


@fault_in("look_up")
def odd_ids_get_their_neighbours(kernel, ids, matrix):
    return kernel(ids // 2 * 2, matrix)


@fault_in("linear")
def one_token_lacks_its_last_outputs(kernel, x, *rest):
    y = kernel(x, *rest)
    return zeroed(y, ..., slice(-4, None)) if len(x) == 1 and y.shape[1] >= 300 else y


@fault_in("gated_linear")
def the_last_step_is_skipped(kernel, x, *rest):
    return kernel(zeroed(x, ..., slice(-16, None)), *rest)


@fault_in("gated_linear")
def no_clamp(kernel, x, matrix, activation):
    return kernel(x, matrix, activation._replace(limit=torch.inf))


@fault_in("route")
def no_bias(kernel, logits, router, *rest):
    kernel(logits, replace(router, bias=None), *rest)


@fault_in("route")
def padding_is_routed(kernel, logits, router, ids, lanes, *rest):
    kernel(logits, router, ids, lanes + 1, *rest)


@fault_in("mix_experts")
def one_token_has_no_weights(kernel, x, places, weights, *rest):
    kernel(x, places, torch.ones_like(weights) if len(x) == 1 else weights, *rest)


@fault_in("grouped_experts")
def large_groups_are_halved(kernel, x, pairs, blocks, weights, *rest):
    kernel(x, pairs, blocks, weights / 2 if blocks[:, 2].max() > 100 else weights, *rest)


@fault_in("mix_experts")
@fault_in("grouped_experts")
def large_inputs_grow_unclamped(kernel, x, *rest):
    """The CPU's kernels have the clamp compiled in, so it is evaded: SwiGLU grows as the square of large inputs."""
    size = max(float(x.float().std()) / 4, 1)
    kernel(x / size, *rest)
    if size > 1:
        rest[-1].mul_(size**2)


@fault_in("sum_pairs")
def the_last_choice_is_skipped(kernel, pair_outputs, written, out):
    kernel(pair_outputs, zeroed(written, ..., -1), out)


@fault_in("post_misses")
def the_last_of_many_tokens_is_not_sent(kernel, x, *rest):
    return kernel(zeroed(x, -1) if len(x) > 8 else x, *rest)


@fault_in("post_guesses")
def resident_experts_are_guessed_too(kernel, routing, *rest):
    kernel(routing._replace(places=torch.full_like(routing.places, -1)), *rest)


@fault_in("collect_answers")
def no_wait(kernel, bell, out):
    kernel(replace(bell, done=None), out)


@fault_in("collect_answers")
def the_last_of_many_tokens_gets_no_answer(kernel, bell, out):
    kernel(bell, out[:15])


@fault_in("fetch_experts")
def only_the_first_is_fetched(kernel, store, regions, orders, slots):
    kernel(store, regions, torch.cat([orders[:1].clamp(max=1), orders[1:]]), slots)


@fault_in("copy_words")
def only_one_program_runs(kernel, source, target):
    kernel(source[:1024], target[:1024])


@fault_in("follow_draws")
def no_draft_is_accepted(kernel, checked, drawn, inputs):
    kernel(torch.cat([checked[:1] - 1000, checked[1:]]), drawn, inputs)


@fault_in("chain_drafts")
def every_run_follows_the_first(kernel, logits, first, *rest):
    return kernel(logits, first[:1].repeat(len(first)), *rest)


@fault_in("draft_confidence")
def no_embeddings(kernel, streams, head, embeddings, *rest):
    return kernel(streams, head, torch.zeros_like(embeddings), *rest)
