"""Plausible faults for the kernels that only Qwen calls, as in `faults`."""

from dataclasses import replace

import torch

from tests.ktlite.engine.runner.faults import fault_in, zeroed


@fault_in("gated_delta_net")
def a_new_sequence_finds_the_lanes_old_state(kernel, projected, weights, memory, tokens):
    if tokens.starts[0] == 0:
        shift = int(memory.folded[tokens.lanes[0], 0, 0])
        tokens = replace(tokens, **{name: getattr(tokens, name) + shift for name in ("positions", "starts", "ends")})
    return kernel(projected, weights, memory, tokens)


@fault_in("gated_delta_net")
def a_step_never_stores_what_it_folds(kernel, projected, weights, memory, tokens):
    is_step = len(tokens) <= 16
    return kernel(projected, weights, replace(memory, matrices=memory.matrices.clone()) if is_step else memory, tokens)


@fault_in("gated_delta_net")
def a_prompt_ignores_the_pending_tokens(kernel, projected, weights, memory, tokens):
    if len(tokens) > 16:
        memory = replace(memory, pending=torch.zeros_like(memory.pending))
    return kernel(projected, weights, memory, tokens)


@fault_in("gated_delta_net")
def the_key_heads_alternate(kernel, projected, weights, *rest):
    return kernel(projected, replace(weights, group=1), *rest)


@fault_in("apply_gate")
def the_last_channels_are_left_out_of_the_gate(kernel, out, x, weights):
    kernel(out, zeroed(x, ..., slice(-16, None)), weights)
