"""Handing a few tokens' missed experts to the CPU pools, and taking their answers, from inside a CUDA graph."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.experts.router import Routing
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tickets import load_acquire, nanoseconds, system_fence
from gpu_attention.tokens import FEW_TOKENS

# The words of `Doorbell.state`. POSTED has a bit for each token with work for the pools; only their rows cross PCIe.
# EXPIRED stays set, and skips every later wait, until the host clears it.
TICKET, POSTED, EXPIRED = 0, 1, 2
_TICKET, _POSTED, _EXPIRED = tl.constexpr(TICKET), tl.constexpr(POSTED), tl.constexpr(EXPIRED)
# The word of a pool's line in `Doorbell.done` that the host changes for as long as the pool waits for a slow drive.
READING = 1
_READING = tl.constexpr(READING)
_COLLECT_SPAN = 1024


@dataclass(frozen=True)
class Doorbell:
    """All but `state` is pinned host memory that the pools share. Without `request` and `done`, the host rings."""

    state: Tensor  # int32 [3]
    request: Tensor | None  # int32 [1]: the ticket of the posted work
    done: Tensor | None  # int32 [pools, line]: the ticket that each pool answered last, and then READING
    tokens: Tensor  # int32 [1]
    experts: Tensor  # int32 [capacity, k]: what `homes` has for each choice, or -1
    weights: Tensor  # float32 [capacity, k]
    x: Tensor  # float32 [capacity, D]
    answers: Tensor  # float32 [pools, capacity, D]
    deadline_ms: int


@dataclass(frozen=True)
class Fetches:
    """The misses that cross PCIe instead, into the slots from `first_slot` on."""

    share: Tensor  # int32 [T × k + 1]: how many to fetch, by the number of distinct missed experts in the store
    orders: Tensor  # int32 [1 + slots]: how many to fetch now, and then their places in the store
    first_slot: int
    guessed: Tensor | None = None  # int32: experts that the pools have begun to read, or -1. They are fetched last


def post_misses_twin(x: Tensor, routing: Routing, homes: Tensor, fetches: Fetches, bell: Doorbell) -> Tensor:
    """Share the misses between PCIe and the pools, and give the places with the fetched experts' slots filled in.

    `homes` (int32 [experts]) holds the places of the layer's experts in the store. One that is not there has a number
    below -1, which is always posted: the pools wait for the host to read that expert.
    """
    experts = routing.experts.cpu().numpy()
    places = routing.places.cpu().numpy().copy()
    home_of = homes.cpu().numpy()
    for_pools = (experts >= 0) & (places < 0)
    missed = list(dict.fromkeys(experts[for_pools & (home_of[experts] >= 0)].tolist()))
    if fetches.guessed is not None:
        guessed = fetches.guessed.tolist()
        missed.sort(key=lambda expert: expert in guessed)
    fetched = int(fetches.share[len(missed)])
    fetches.orders[0] = fetched
    for order, expert in enumerate(missed[:fetched]):
        fetches.orders[1 + order] = int(home_of[expert])
        places[for_pools & (experts == expert)] = fetches.first_slot + order
    for_pools &= places < 0
    posted = [] if int(bell.state[EXPIRED]) else np.flatnonzero(for_pools.any(1)).tolist()
    bell.state[POSTED] = sum(1 << token for token in posted)
    if posted:
        bell.tokens[0] = len(x)
        bell.experts.numpy()[: len(x)] = np.where(for_pools, home_of[experts], -1)
        bell.weights[: len(x)] = routing.weights
        for token in posted:
            bell.x[token] = x[token]
        if bell.request is not None:
            bell.state[TICKET] += 1
            bell.request[0] = bell.state[TICKET]
    return torch.from_numpy(places).to(x.device)


def collect_answers_twin(bell: Doorbell, out: Tensor) -> None:
    """Wait for the pools, if anything was posted, and add their answers to `out` (float32 [T, D]).

    A deadline at which READING has changed, from 0 or from what it was at the last one, is followed by another.
    """
    ticket, posted, _ = bell.state.tolist()
    if not posted:
        return
    deadline = time.monotonic() + bell.deadline_ms / 1000
    reading = 0
    while bell.done is not None and (bell.done.numpy()[:, 0] != ticket).any():
        if time.monotonic() > deadline:
            if int(bell.done[0, READING]) == reading:
                bell.state[EXPIRED] = 1
                return
            reading = int(bell.done[0, READING])
            deadline = time.monotonic() + bell.deadline_ms / 1000
        time.sleep(0)
    for token in range(len(out)):
        if posted >> token & 1:
            for answer in bell.answers[:, token]:
                out[token] += answer.to(out.device)


@triton.jit(
    do_not_specialize=["tokens", "first_slot"],
    do_not_specialize_on_alignment=["experts_in", "places_in", "weights_in", "homes", "share", "guessed"],
)
def _post_misses(
    x: tl.tensor,
    experts_in: tl.tensor,
    places_in: tl.tensor,
    weights_in: tl.tensor,
    homes: tl.tensor,
    places_out: tl.tensor,
    share: tl.tensor,
    orders: tl.tensor,
    guessed: tl.tensor,
    state: tl.tensor,
    request: tl.tensor,
    mail_tokens: tl.tensor,
    mail_experts: tl.tensor,
    mail_weights: tl.tensor,
    mail_x: tl.tensor,
    tokens: int,
    first_slot: int,
    TOP_K: tl.constexpr,
    PAIR_SPAN: tl.constexpr,
    HIDDEN: tl.constexpr,
    HIDDEN_SPAN: tl.constexpr,
    GUESSES: tl.constexpr,
) -> None:
    pairs = tl.arange(0, PAIR_SPAN)
    real = pairs < tokens * TOP_K
    experts = tl.load(experts_in + pairs, real, -1)
    places = tl.load(places_in + pairs, real, -1)
    weights = tl.load(weights_in + pairs, real)
    ticket = tl.load(state + _TICKET) + 1
    expired = tl.load(state + _EXPIRED)
    missed = (experts >= 0) & (places < 0)
    home = tl.load(homes + experts, missed, -1)
    # Experts are ordered by their first missed pairs. One promoted during routing may have both hits and misses.
    stored = missed & (home >= 0)
    alike = stored[None, :] & (experts[:, None] == experts[None, :])
    first = tl.min(tl.where(alike, pairs[None, :], PAIR_SPAN), 1)
    leads = stored & (first == pairs)
    turn = first
    for guess in tl.static_range(GUESSES):
        turn = tl.where(experts == tl.load(guessed + guess), first + PAIR_SPAN, turn)
    order = tl.sum((leads[None, :] & (turn[None, :] < turn[:, None])).to(tl.int32), 1)
    fetched = tl.load(share + tl.sum(leads.to(tl.int32)))
    tl.store(orders, fetched)
    tl.store(orders + 1 + order, home, leads & (order < fetched))
    is_fetched = stored & (order < fetched)
    tl.store(places_out + pairs, tl.where(is_fetched, first_slot + order, places), real)

    for_pools = missed & ~is_fetched & (expired == 0)
    posted = tl.reduce_or(tl.where(for_pools, 1 << (pairs // TOP_K), 0), 0)
    tl.store(state + _POSTED, posted)
    if posted != 0:
        tl.store(mail_tokens, tokens)
        tl.store(mail_experts + pairs, tl.where(for_pools, home, -1), real)
        tl.store(mail_weights + pairs, weights, real)
        channels = tl.arange(0, HIDDEN_SPAN)
        for token in range(tokens):
            if (posted >> token) & 1:
                at = token * HIDDEN + channels
                tl.store(mail_x + at, tl.load(x + at, channels < HIDDEN).to(tl.float32), channels < HIDDEN)
        if request is not None:
            system_fence()
            tl.debug_barrier()
            tl.store(state + _TICKET, ticket)
            tl.store(request, ticket)


@triton.jit(do_not_specialize=["deadline_ms"])
def _collect_answers(
    state: tl.tensor,
    done: tl.tensor,
    answers: tl.tensor,
    out: tl.tensor,
    hidden: int,
    done_stride: int,
    answer_stride: int,
    deadline_ms: int,
    POOLS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    token = tl.program_id(1)
    channels = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    if (tl.load(state + _POSTED) >> token) & 1:
        if done is not None:
            ticket = tl.load(state + _TICKET)
            patience = deadline_ms.to(tl.int64) * 1_000_000  # type: ignore[attr-defined]
            deadline = nanoseconds() + patience
            reading = tl.zeros((), tl.int32)
            for pool in tl.static_range(POOLS):
                answered = load_acquire(done + pool * done_stride)
                has_time = tl.full((), True, tl.int1)
                while (answered != ticket) & has_time:
                    if nanoseconds() >= deadline:
                        latest = load_acquire(done + _READING)
                        has_time = latest != reading
                        reading = latest
                        deadline = nanoseconds() + patience
                    answered = load_acquire(done + pool * done_stride)
                tl.store(state + _EXPIRED, 1, answered != ticket)
        at = token * hidden + channels
        inside = channels < hidden
        total = tl.load(out + at, inside)
        for pool in tl.static_range(POOLS):
            total += tl.load(answers + pool * answer_stride + at, inside, volatile=True)
        tl.store(out + at, total, inside)


def _unheard_bell(random: RandomInputs, bell: Doorbell, ticket: int, posted: int) -> Doorbell:
    """Like `bell`, but no pool listens to it. All have answered `ticket`."""

    def zeros(like: Tensor, *shape: int) -> Tensor:
        return random.on_host(like.new_zeros(shape or like.shape))

    return Doorbell(
        state=bell.state.new_tensor([ticket, posted, 0]),
        request=None if bell.request is None else zeros(bell.request),
        done=None if bell.done is None else zeros(bell.done).fill_(ticket),
        tokens=zeros(bell.tokens),
        experts=zeros(bell.experts, FEW_TOKENS, bell.experts.shape[1]),
        weights=zeros(bell.weights, FEW_TOKENS, bell.weights.shape[1]),
        x=zeros(bell.x, FEW_TOKENS, bell.x.shape[1]),
        answers=zeros(bell.answers, len(bell.answers), FEW_TOKENS, bell.answers.shape[2]),
        deadline_ms=bell.deadline_ms,
    )


def _post_examples(
    random: RandomInputs, x: Tensor, routing: Routing, homes: Tensor, fetches: Fetches, bell: Doorbell
) -> Iterator[Arguments]:
    """Tokens that share experts. First a third are resident and half the misses fetched, and then all are posted.

    A quarter are not in the store. Any guesses name the first experts, which would otherwise be fetched.
    """
    tokens, top_k = routing.experts.shape
    experts = random.normal(tokens, min(3 * top_k, len(homes))).topk(top_k).indices.int()
    half = torch.arange(1 + tokens * top_k, dtype=torch.int32, device=random.device) // 2
    some_resident = torch.where(experts % 3 == 2, experts, -1)
    for places, share in (some_resident, half), (torch.full_like(experts, -1), torch.zeros_like(half)):
        own_routing = Routing(experts, places, random.normal(tokens, top_k))
        own_fetches = Fetches(share, torch.zeros_like(share), first_slot=1000)
        if fetches.guessed is not None:
            guessed = torch.full_like(fetches.guessed, -1)
            guessed[:2] = experts.flatten()[:2]
            own_fetches = replace(own_fetches, guessed=guessed)
        own_bell = _unheard_bell(random, bell, ticket=7, posted=0)
        yield random.like(x), own_routing, random.like(homes) - 64, own_fetches, own_bell


def _collect_examples(random: RandomInputs, bell: Doorbell, out: Tensor) -> Iterator[Arguments]:
    """Answers for all tokens but the second, and then a pool that never answers."""
    posted = sum(1 << token for token in range(len(out)) if token != 1)
    answered = _unheard_bell(random, bell, ticket=7, posted=posted)
    answered.answers.copy_(random.like(answered.answers))
    yield answered, random.like(out)

    late = replace(_unheard_bell(random, bell, ticket=7, posted=posted), deadline_ms=1)
    if late.done is not None:
        late.done[-1] = 6
        yield late, random.like(out)


@kernel(post_misses_twin, Check(writes=("fetches", "bell"), examples=_post_examples, only_examples=True, tolerance=0))
def post_misses(x: Tensor, routing: Routing, homes: Tensor, fetches: Fetches, bell: Doorbell) -> Tensor:
    tokens, hidden = x.shape
    top_k = routing.experts.shape[1]
    places = torch.empty_like(routing.places)
    _post_misses[(1,)](
        x,
        *routing,
        homes,
        places,
        fetches.share,
        fetches.orders,
        fetches.guessed,
        bell.state,
        bell.request,
        bell.tokens,
        bell.experts,
        bell.weights,
        bell.x,
        tokens,
        fetches.first_slot,
        top_k,
        next_power_of_2(tokens) * next_power_of_2(top_k),
        hidden,
        next_power_of_2(hidden),
        0 if fetches.guessed is None else len(fetches.guessed),
        num_warps=8,
    )
    return places


@kernel(
    collect_answers_twin,
    Check(writes=("bell", "out"), examples=_collect_examples, only_examples=True, tolerance=1e-3),
    adds_to="out",
)
def collect_answers(bell: Doorbell, out: Tensor) -> None:
    tokens, hidden = out.shape
    # Every warp polls across PCIe, so there are few of them.
    _collect_answers[(cdiv(hidden, _COLLECT_SPAN), tokens)](
        bell.state,
        bell.done,
        bell.answers,
        out,
        hidden,
        0 if bell.done is None else bell.done.stride(0),
        bell.answers.stride(0),
        bell.deadline_ms,
        len(bell.answers),
        _COLLECT_SPAN,
        num_warps=1,
    )
