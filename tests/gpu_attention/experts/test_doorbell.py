import threading
import time
from dataclasses import replace

import pytest
import torch

from gpu_attention.experts.doorbell import (
    EXPIRED,
    POSTED,
    READING,
    Doorbell,
    Fetches,
    collect_answers,
    collect_answers_twin,
    post_misses,
    post_misses_twin,
)
from gpu_attention.experts.router import Router, Routing, route
from gpu_attention.experts.transfer import copy_words, fetch_experts
from tests.gpu_attention.compilation import assert_fits_blackwell

TWINS = pytest.param(post_misses_twin, collect_answers_twin, "cpu", id="twins")
KERNELS = pytest.param(post_misses, collect_answers, "cuda", id="kernels", marks=pytest.mark.gpu)
both = pytest.mark.parametrize(("post", "collect", "device"), [TWINS, KERNELS])

HIDDEN = 96
EXPERTS = [[4, 1, 7], [7, 2, 4], [-1, -1, -1], [5, 1, 2]]
# Expert 2 was promoted between the routing of tokens 1 and 3.
PLACES = [[-1, 30, -1], [-1, 31, -1], [-1, -1, -1], [-1, 30, -1]]


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def doorbell(device, hidden=HIDDEN, top_k=3, deadline_ms=5000):
    def shared(*shape, dtype=torch.int32):
        return torch.zeros(shape, dtype=dtype, pin_memory=device == "cuda")

    floats = [shared(*shape, dtype=torch.float32) for shape in ((16, top_k), (16, hidden), (2, 16, hidden))]
    return Doorbell(
        integers([0, 0, 0], device), shared(1), shared(2, 32), shared(1), shared(16, top_k), *floats, deadline_ms
    )


def posted(post, bell, device, fetched, homes=range(100, 108)):
    torch.manual_seed(0)
    x = torch.randn(4, HIDDEN).to(device)
    routing = Routing(integers(EXPERTS, device), integers(PLACES, device), torch.rand(4, 3).to(device))
    fetches = Fetches(integers([0, 0, 0, fetched, fetched], device), integers([9] * 5, device), 40)
    places = post(x, routing, integers(homes, device), fetches, bell)
    return x, routing, places.tolist(), fetches.orders.tolist()


@both
def test_misses_are_shared_and_answered(post, collect, device):
    bell = doorbell(device)
    x, routing, places, orders = posted(post, bell, device, fetched=1)
    assert orders[:2] == [1, 104]
    assert places == [[40, 30, -1], [-1, 31, 40], [-1, -1, -1], [-1, 30, -1]]
    assert bell.experts[:4].tolist() == [[-1, -1, 107], [107, -1, -1], [-1, -1, -1], [105, -1, 102]]
    assert (bell.request.item(), bell.tokens.item()) == (1, 4)
    assert torch.equal(bell.x[[0, 1, 3]], x[[0, 1, 3]].cpu())
    assert not bell.x[2].any()
    assert torch.equal(bell.weights[:4], routing.weights.cpu())

    def answer():
        bell.answers[0], bell.answers[1], bell.done[:, 0] = 2, 4, 1

    out = torch.ones(4, HIDDEN, device=device)
    threading.Timer(0.05, answer).start()
    collect(bell, out)
    assert out.unique(dim=1).tolist() == [[7], [7], [1], [7]]
    assert not bell.state[EXPIRED]


@both
def test_only_the_rows_of_tokens_that_miss_cross_the_link(post, collect, device):
    torch.manual_seed(0)
    hidden, missing = 2500, [5, 15]
    bell, x, out = doorbell(device, hidden), torch.randn(16, hidden), torch.ones(16, hidden, device=device)
    places = integers([[30, -1 if token in missing else 31, 32] for token in range(16)], device)
    routing = Routing(integers([[0, 1, 2]] * 16, device), places, torch.rand(16, 3).to(device))
    post(x.to(device), routing, integers(range(3), device), Fetches(*integers([[0, 0]] * 2, device), 40), bell)
    assert int(bell.state[POSTED]) == sum(2**token for token in missing)
    assert bell.x.any(1).nonzero().flatten().tolist() == missing
    assert torch.equal(bell.x[missing], x[missing])

    bell.answers[:], bell.done[:, 0] = torch.randn(2, 16, hidden), 1
    expected = torch.ones(16, hidden)
    expected[missing] += bell.answers.sum(0)[missing]
    collect(bell, out)
    torch.testing.assert_close(out.cpu(), expected)


@both
def test_nothing_is_posted_without_work_for_the_pools(post, collect, device):
    bell, out = doorbell(device), torch.ones(4, HIDDEN, device=device)
    bell.answers.fill_(torch.nan)
    assert posted(post, bell, device, fetched=4)[3] == [4, 104, 107, 105, 102]
    collect(bell, out)
    assert (out == 1).all()
    assert not bell.request.item()


@both
def test_a_missed_deadline_sticks_and_skips_later_waits(post, collect, device):
    bell, out = doorbell(device, deadline_ms=20), torch.ones(4, HIDDEN, device=device)
    posted(post, bell, device, fetched=0)
    bell.done[0, 0] = 1  # the other pool never answers
    collect(bell, out)
    assert bell.state[EXPIRED]
    posted(post, bell, device, fetched=0)
    assert (bell.request.item(), bell.state[POSTED].item(), bell.state[EXPIRED].item()) == (1, 0, 1)


@both
def test_an_expert_that_is_not_in_the_store_is_posted_and_never_fetched(post, collect, device):
    bell = doorbell(device)
    _, _, places, orders = posted(post, bell, device, fetched=3, homes=[100, 101, 102, 103, -6, 105, 106, 107])
    assert orders[:4] == [3, 107, 105, 102]
    assert places == [[-1, 30, 40], [40, 31, -1], [-1, -1, -1], [41, 30, 42]]
    assert bell.experts[:4].tolist() == [[-6, -1, -1], [-1, -1, -6], [-1, -1, -1], [-1, -1, -1]]


@both
@pytest.mark.parametrize("answers", [True, False])
def test_the_deadline_moves_for_as_long_as_the_host_reads(post, collect, device, answers):
    bell = doorbell(device, deadline_ms=400)
    out = torch.ones(4, HIDDEN, device=device)
    collect(bell, out)  # compiles
    posted(post, bell, device, fetched=0)

    def read_slowly():
        for _ in range(50):
            bell.done.numpy()[:, READING] += 1
            time.sleep(0.02)
        bell.done.numpy()[:, 0] = answers

    reader = threading.Thread(target=read_slowly)
    reader.start()
    collect(bell, out)
    assert bool(bell.state[EXPIRED]) != answers
    assert bell.done[0, READING] == 50
    reader.join()


def launch_the_hand_off():
    words, bell = integers([0] * 256, "cpu"), doorbell("cpu", 7168, 6)
    for tokens, ringing in (1, bell), (16, bell), (4, replace(bell, request=None, done=None)):
        routing = Routing(*torch.zeros(2, tokens, 6, dtype=torch.int32), torch.zeros(tokens, 6))
        post_misses(torch.zeros(tokens, 7168).bfloat16(), routing, words, Fetches(words, words, 5), ringing)
        collect_answers(ringing, torch.zeros(tokens, 7168))
    for router in (
        Router("softmax"),
        Router("sqrt_softplus", bias=words.float()),
        Router("sqrt_softplus", by_token=words),
        Router("softmax", bias=words.float()),
        Router("sigmoid", bias=words.float()),
    ):
        route(torch.zeros(4, 384), router, words, words, words, routing)
    copy_words(words, words)
    fetch_experts(words.view(torch.uint8), torch.zeros(4, 2, dtype=torch.int64), words, words.view(torch.uint8))


def test_the_hand_off_fits_blackwell():
    assert_fits_blackwell(launch_the_hand_off)
