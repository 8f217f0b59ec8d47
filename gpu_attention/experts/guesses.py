"""Picking the cold experts that a layer is likeliest to miss, from a guess at its routing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.experts.router import Routing
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.sizes import next_power_of_2


@dataclass(frozen=True)
class Guesses:
    """Up to `count` for the pools, the likeliest first. The rest of each tensor is -1."""

    experts: Tensor  # int32 [n]
    homes: Tensor  # int32 [n], in the pools' pinned memory: their places in the store
    count: int


def post_guesses_twin(routing: Routing, homes: Tensor, guesses: Guesses) -> None:
    """Rank the experts of a contiguous `routing` that have no slot, and have a place in `homes` (int32 [experts]).

    A token gives k votes to its first choice, and one to its last. Of experts with equal votes the first chosen wins.
    """
    home_of = homes.tolist()
    votes = Counter[int]()
    for experts, places in zip(routing.experts.tolist(), routing.places.tolist(), strict=True):
        for choice, (expert, place) in enumerate(zip(experts, places, strict=True)):
            if expert >= 0 and place < 0 and home_of[expert] >= 0:
                votes[expert] += len(experts) - choice
    ranked = [expert for expert, _ in votes.most_common()]
    pooled = ranked[: guesses.count]
    nothing = [-1] * (len(guesses.experts) - len(pooled))
    guesses.experts.copy_(torch.tensor(pooled + nothing))
    guesses.homes.copy_(torch.tensor([home_of[expert] for expert in pooled] + nothing))


@triton.jit(
    do_not_specialize=["tokens", "count"],
    do_not_specialize_on_alignment=["experts_in", "places_in", "homes", "experts_out", "homes_out"],
)
def _post_guesses(
    experts_in: tl.tensor,
    places_in: tl.tensor,
    homes: tl.tensor,
    experts_out: tl.tensor,
    homes_out: tl.tensor,
    tokens: int,
    count: int,
    TOP_K: tl.constexpr,
    PAIR_SPAN: tl.constexpr,
    GUESSES: tl.constexpr,
) -> None:
    pairs = tl.arange(0, PAIR_SPAN)
    real = pairs < tokens * TOP_K
    experts = tl.load(experts_in + pairs, real, -1)
    missed = (experts >= 0) & (tl.load(places_in + pairs, real, -1) < 0)
    stored = tl.load(homes + experts, missed, -1) >= 0
    alike = stored[None, :] & (experts[:, None] == experts[None, :])
    leads = stored & (tl.min(tl.where(alike, pairs[None, :], PAIR_SPAN), 1) == pairs)
    votes = tl.sum(tl.where(alike, TOP_K - pairs[None, :] % TOP_K, 0), 1)
    merit = votes * PAIR_SPAN - pairs
    rank = tl.sum((leads[None, :] & (merit[None, :] > merit[:, None])).to(tl.int32), 1)

    ranks = tl.arange(0, GUESSES)
    ranked = tl.max(tl.where(leads[None, :] & (rank[None, :] == ranks[:, None]), experts[None, :], -1), 1)
    pooled = tl.where(ranks < count, ranked, -1)
    tl.store(experts_out + ranks, pooled)
    tl.store(homes_out + ranks, tl.load(homes + pooled, pooled >= 0, -1))


def _examples(random: RandomInputs, routing: Routing, homes: Tensor, guesses: Guesses) -> Iterator[Arguments]:
    """Tokens that share experts, of which none, a third and all are resident. A quarter are not in the store."""
    tokens, top_k = routing.experts.shape
    experts = random.normal(tokens, min(3 * top_k, len(homes))).topk(top_k).indices.int()
    for places in torch.full_like(experts, -1), torch.where(experts % 3 == 2, experts, -1), experts:
        own = Guesses(random.like(guesses.experts), random.on_host(random.like(guesses.homes)), guesses.count)
        yield Routing(experts, places, routing.weights), random.like(homes) - 64, own


@kernel(post_guesses_twin, Check(writes="guesses", examples=_examples, only_examples=True, tolerance=0))
def post_guesses(routing: Routing, homes: Tensor, guesses: Guesses) -> None:
    tokens, top_k = routing.experts.shape
    span = next_power_of_2(tokens) * next_power_of_2(top_k)
    _post_guesses[(1,)](
        routing.experts,
        routing.places,
        homes,
        guesses.experts,
        guesses.homes,
        tokens,
        guesses.count,
        top_k,
        span,
        len(guesses.experts),
        num_warps=1 if span <= 16 else 8,
    )
