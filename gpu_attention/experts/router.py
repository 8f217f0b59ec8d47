"""Choosing each token's experts, and finding those that are on the GPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.sizes import next_power_of_2
from gpu_attention.tokens import PADDING_LANE

Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]


@dataclass(frozen=True)
class Router:
    """`scoring` makes scores of the logits. The chosen experts' scores, scaled to sum to `total`, are their weights."""

    scoring: Scoring
    total: float = 1.0
    bias: Tensor | None = None  # float32 [experts], added to the scores for choosing only
    by_token: Tensor | None = None  # int32 [vocabulary, k], a fixed choice
    image_bias: Tensor | None = None  # the caller routes image tokens again, with this in place of `bias`


class Routing(NamedTuple):
    """Each is [T, k], perhaps the first columns of wider rows. Padding tokens have -1 for experts and places."""

    experts: Tensor  # int32
    places: Tensor  # int32: the expert's slot, or -1
    weights: Tensor  # float32


def route_twin(logits: Tensor, router: Router, ids: Tensor, lanes: Tensor, slot_of: Tensor, out: Routing) -> None:
    """From float32 logits [T, experts] and the layer's int32 table of slots. Of equal scores the first wins."""
    if router.by_token is not None:
        experts = router.by_token[ids].long()
    else:
        experts = _sort_keys(logits, router).argsort(dim=1, descending=True, stable=True)[:, : out.experts.shape[1]]
    # A softmax over the chosen alone differs from the whole one by a factor, which the scaling takes away.
    scores = _scores_twin(logits.gather(1, experts), router.scoring)
    torch.mul(scores, router.total / (scores.sum(1, keepdim=True) + 1e-20), out=out.weights)
    padding = (lanes == PADDING_LANE)[:, None]
    out.experts.copy_(experts).masked_fill_(padding, -1)
    out.places.copy_(slot_of[experts]).masked_fill_(padding, -1)


def _sort_keys(logits: Tensor, router: Router) -> Tensor:
    # Scores rise with their logits, which stay apart where scores would round to the same number.
    return logits if router.bias is None else _scores_twin(logits, router.scoring) + router.bias


def _scores_twin(logits: Tensor, scoring: Scoring) -> Tensor:
    match scoring:
        case "softmax":
            return logits.softmax(1)
        case "sigmoid":
            return logits.sigmoid()
        case "sqrt_softplus":
            return torch.nn.functional.softplus(logits).sqrt()


@triton.jit
def _scores(logits: tl.tensor, real: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    """Logits that are not `real` take no part in a softmax."""
    if SCORING == "softmax":
        logits = tl.where(real, logits, -float("inf"))
        powers = tl.exp(logits - tl.max(logits))
        scores = powers / tl.sum(powers)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        tl.static_assert(SCORING == "sqrt_softplus", "the router has no such scoring function")
        scores = tl.sqrt_rn(_softplus(logits))
    return scores


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # 1 + small rounds away what the series keeps.
    tail = tl.where(small < 0.03, small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25))), tl.log(1 + small))
    return tl.where(x < 0, 0, x) + tail


@triton.jit(do_not_specialize_on_alignment=["ids", "lanes", "slot_of", "experts_out", "places_out", "weights_out"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    by_token: tl.tensor,
    ids: tl.tensor,
    lanes: tl.tensor,
    slot_of: tl.tensor,
    experts_out: tl.tensor,
    places_out: tl.tensor,
    weights_out: tl.tensor,
    total: float,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    TOP_K: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    CHOICE_SPAN: tl.constexpr,
    SCORING: tl.constexpr,
    PADDING: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    numbers = tl.arange(0, EXPERT_SPAN)
    choices = tl.arange(0, CHOICE_SPAN)
    real = numbers < EXPERTS
    used = choices < TOP_K
    row = logits + token * EXPERTS
    if by_token is not None:
        experts = tl.load(by_token + tl.load(ids + token) * TOP_K + choices, used, 0)
    else:
        keys = tl.load(row + numbers, real, 0.0)
        if bias is not None:
            keys = _scores(keys, real, SCORING) + tl.load(bias + numbers, real, 0.0)
        # NaN comes first, as in the twin, so that it reaches the weights.
        keys = tl.where(real, tl.where(keys == keys, keys, float("inf")), -float("inf"))
        experts = tl.zeros((CHOICE_SPAN,), tl.int32)
        for choice in tl.static_range(TOP_K):
            best = tl.min(tl.where(keys == tl.max(keys), numbers, EXPERT_SPAN))
            experts = tl.where(choices == choice, best, experts)
            keys = tl.where(numbers == best, -float("inf"), keys)
    scores = _scores(tl.load(row + experts, used, -float("inf")), used, SCORING)
    live = tl.load(lanes + token) != PADDING
    at = token * OUT_STRIDE + choices
    tl.store(weights_out + at, scores * (total / (tl.sum(scores) + 1e-20)), used)
    tl.store(experts_out + at, tl.where(live, experts, -1), used)
    tl.store(places_out + at, tl.where(live, tl.load(slot_of + experts, used), -1), used)


def _examples(
    random: RandomInputs, logits: Tensor, router: Router, ids: Tensor, lanes: Tensor, slot_of: Tensor, out: Routing
) -> Iterator[Arguments]:
    """Logits without near ties and a bias that matters, without padding and with it."""
    tokens, experts = logits.shape
    top_k = out.experts.shape[1]
    candidates = 2 * random.normal(4 * tokens, experts) - 2
    if router.bias is not None:
        router = replace(router, bias=random.like(router.bias) * _scores_twin(candidates, router.scoring).std())
    keys = _sort_keys(candidates, router).sort(descending=True).values
    keys = torch.nn.functional.pad(keys, (0, 1), value=-torch.inf)
    closest_gaps = (keys[:, :top_k] - keys[:, 1 : top_k + 1]).amin(1)
    own_logits = candidates[closest_gaps.topk(tokens).indices]
    for first_lane in (PADDING_LANE + 1, PADDING_LANE):
        own_lanes = torch.full_like(lanes, PADDING_LANE + 1)
        own_lanes[0] = first_lane
        yield own_logits, router, ids, own_lanes, random.like(slot_of), Routing(*map(random.like, out))


@kernel(route_twin, Check(writes="out", examples=_examples, only_examples=True, tolerance=1e-3))
def route(logits: Tensor, router: Router, ids: Tensor, lanes: Tensor, slot_of: Tensor, out: Routing) -> None:
    tokens, experts = logits.shape
    top_k = out.experts.shape[1]
    _route[(tokens,)](
        logits,
        router.bias,
        router.by_token,
        ids,
        lanes,
        slot_of,
        *out,
        router.total,
        experts,
        next_power_of_2(experts),
        top_k,
        out.experts.stride(0),
        next_power_of_2(top_k),
        router.scoring,
        PADDING_LANE,
        num_warps=1,
    )
