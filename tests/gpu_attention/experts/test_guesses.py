from dataclasses import replace

import pytest
import torch

from gpu_attention.experts.doorbell import Fetches, post_misses, post_misses_twin
from gpu_attention.experts.guesses import Guesses, post_guesses, post_guesses_twin
from gpu_attention.experts.router import Routing
from tests.gpu_attention.checks.test_comparison import assert_passes
from tests.gpu_attention.compilation import assert_fits_blackwell
from tests.gpu_attention.experts.test_doorbell import EXPERTS, HIDDEN, PLACES, doorbell, integers
from tests.gpu_attention.experts.test_transfer import DEVICE, on_host

HOMES = list(range(100, 108))


def routing_of(experts, places, device=DEVICE):
    experts = integers(experts, device)
    return Routing(experts, integers(places, device), torch.ones(experts.shape, device=device))


def blank_guesses(count):
    return Guesses(integers([9] * 4, DEVICE), on_host(integers([9] * 4, "cpu")), count)


def silent_bell():
    """The interpreter cannot ring."""
    return replace(doorbell(DEVICE), request=None, done=None)


@pytest.mark.parametrize("post", [post_guesses, post_guesses_twin])
@pytest.mark.parametrize(
    ("count", "absent", "expected"), [(4, 0, [4, 7, 5, 2]), (2, 0, [4, 7, -1, -1]), (4, 7, [4, 5, 2, -1])]
)
def test_cold_experts_are_ranked_by_the_votes_of_all_tokens(post, count, absent, expected):
    """4 and 7 each have four votes, 5 has three, and 2 has one where it was cold."""
    homes = [-2 - expert if expert == absent else home for expert, home in enumerate(HOMES)]
    guesses = blank_guesses(count)
    post(routing_of(EXPERTS, PLACES), integers(homes, DEVICE), guesses)
    assert guesses.experts.tolist() == expected
    assert guesses.homes.tolist() == [HOMES[expert] if expert >= 0 else -1 for expert in expected]


@pytest.mark.parametrize("post", [post_misses, post_misses_twin])
@pytest.mark.parametrize(("fetched", "orders"), [(1, [107]), (3, [107, 102, 104])])
def test_what_the_pools_have_read_is_fetched_last(post, fetched, orders):
    fetches = Fetches(integers([fetched] * 5, DEVICE), integers([9] * 5, DEVICE), 40, integers([5, 4, 6, -1], DEVICE))
    x = torch.zeros(4, HIDDEN, device=DEVICE)
    places = post(x, routing_of(EXPERTS, PLACES), integers(HOMES, DEVICE), fetches, silent_bell())
    assert fetches.orders[: 1 + fetched].tolist() == [fetched, *orders]
    assert places[:2].tolist() == ([[-1, 30, 40], [40, 31, -1]] if fetched == 1 else [[42, 30, 40], [40, 31, 42]])


@pytest.mark.parametrize("tokens", [1, 16])
def test_the_examples_pass(tokens):
    routing = routing_of([[0] * 3] * tokens, [[0] * 3] * tokens)
    words = integers([0] * 20, DEVICE)
    assert_passes("post_guesses", routing, words, blank_guesses(2))
    fetches = Fetches(words, words, 40, words[:4])
    assert_passes("post_misses", torch.zeros(tokens, HIDDEN, device=DEVICE), routing, words, fetches, silent_bell())


def launch_guessing():
    words = integers([0] * 256, "cpu")
    for tokens in 1, 16:
        routing = routing_of([[0] * 6] * tokens, [[0] * 6] * tokens, "cpu")
        post_guesses(routing, words, Guesses(words[:4], words[:4], 2))
        fetches = Fetches(words, words, 5, words[:4])
        post_misses(torch.zeros(tokens, 4096).bfloat16(), routing, words, fetches, doorbell("cpu", 4096, 6))


def test_guessing_fits_blackwell():
    assert_fits_blackwell(launch_guessing)
