"""The sampler against transformers' logits processors. Its chances come from a lattice, so there is little noise."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from gpu_attention.kernels import Kernels
from ktlite.engine.runner.graphs import Graphs
from ktlite.engine.runner.sampler import Draw, Sampler
from ktlite.family.transfer import Uploader
from ktlite.messages import Sampling
from tests.ktlite.engine.harness import DEVICES

VOCABULARY, ROWS = 1100, 64  # two whole blocks and a part of a third
LATTICE = [((point + 0.5) / 1597, (point * 987 % 1597 + 0.5) / 1597) for point in range(1597)]
ALMOST_ONE = 1 - 2**-24
CORNERS = [(first, second) for first in (0, ALMOST_ONE) for second in (0, ALMOST_ONE)]


@pytest.fixture(scope="module", params=DEVICES)
def sampler(request):
    on_gpu = request.param == "cuda"
    uploader = Uploader(torch.device(request.param), Kernels.triton() if on_gpu else Kernels.twins())
    sampler = Sampler(VOCABULARY, [1, ROWS], ROWS + 1, uploader, Graphs())
    if on_gpu:
        sampler.capture()
    return sampler


@pytest.fixture(scope="module")
def logits():
    """Twenty likely tokens, among them those at the blocks' edges."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(VOCABULARY, generator=generator) - 60
    likely = [0, 511, 512, 1023, 1024, VOCABULARY - 1, *range(5, 1090, 80)]
    logits[likely] = torch.linspace(-1, 1.5, 20)[torch.randperm(20, generator=generator)]
    return logits


def sample(sampler, logits, draws):
    samples = []
    for first in range(0, len(draws), ROWS):
        sampler.logits[:] = logits
        samples += sampler.start(draws[first : first + ROWS])()
    return samples


def tokens(sampler, logits, sampling, chances, **fields):
    draws = [Draw(1 + row % ROWS, sampling, chance, **fields) for row, chance in enumerate(chances)]
    return [each.token for each in sample(sampler, logits, draws)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7},
        {"temperature": 2.5},
        {"top_k": 7},
        {"top_k": 10**12},
        {"top_p": 0.6},
        {"min_p": 0.3},
        {"temperature": 0.5, "top_k": 9, "top_p": 0.8},
        {"temperature": 1.5, "top_k": 15, "top_p": 0.95, "min_p": 0.5},
    ],
)
def test_distribution(sampler, logits, settings):
    sampling, scores = Sampling(**settings), logits[None].double()
    for warper in (
        TemperatureLogitsWarper(sampling.temperature),
        TopKLogitsWarper(sampling.top_k or VOCABULARY),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    ):
        scores = warper(None, scores)
    expected = scores[0].softmax(0).numpy()
    shares = np.bincount(tokens(sampler, logits, sampling, LATTICE), minlength=VOCABULARY) / len(LATTICE)
    assert np.array_equal(shares > 0, expected > 1e-6)
    assert np.abs(shares - expected).max() < 0.003


@pytest.mark.parametrize(
    "settings",
    [{"temperature": value} for value in (0, 1e-300, 1e-30, 1e-5)]
    + [{"top_k": 1, "temperature": 100}, {"top_p": 0}, {"top_p": 1e-30}, {"min_p": 1}],
)
def test_settings_that_leave_only_the_best_token(sampler, logits, settings):
    for scale in (1, 1e30):
        drawn = tokens(sampler, logits * scale, Sampling(**settings), CORNERS + LATTICE[::50])
        assert set(drawn) == {logits.argmax().item()}


@pytest.mark.parametrize("settings", [{}, {"temperature": 100}, {"top_k": 500}, {"top_p": ALMOST_ONE}])
@pytest.mark.parametrize("allowed", [[700], [3, 600], [1030, 1090]])
def test_no_chance_draws_a_forbidden_token(sampler, logits, settings, allowed):
    offsets = np.full(VOCABULARY, -np.inf, np.float32)
    offsets[allowed] = 0
    drawn = tokens(sampler, logits, Sampling(**settings), CORNERS + LATTICE[::50], offsets=offsets)
    assert set(drawn) <= set(allowed)


def test_equal_logits_are_drawn_evenly(sampler):
    drawn = tokens(sampler, torch.zeros(VOCABULARY), Sampling(), LATTICE)
    assert np.bincount(np.array(drawn) // 100) / len(drawn) == pytest.approx([1 / 11] * 11, abs=0.003)


def test_a_draw_depends_on_no_other_in_its_batch_or_before_it(sampler, logits):
    generator = np.random.default_rng(0)
    kinds = [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.4}]
    draws = [
        Draw(
            1 + row,
            Sampling(**kinds[row % 5]),
            LATTICE[row * 37],
            offsets=None if row % 2 else generator.normal(size=VOCABULARY).astype(np.float32),
            divisors=None if row % 3 else generator.uniform(0.5, 2, VOCABULARY).astype(np.float32),
        )
        for row in range(40)
    ]
    alone = [sample(sampler, logits, [draw])[0] for draw in draws]
    assert sample(sampler, logits, draws) == alone
    assert sample(sampler, logits, draws[::-1]) == alone[::-1]
    assert sampler.latest[1:41].tolist() == [each.token for each in alone]


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_p": 0.5}])
def test_rows_that_are_not_finite_are_flagged_and_still_give_an_id_that_is_safe_to_feed(sampler, logits, settings):
    rows = logits.repeat(ROWS, 1)
    rows[1, 5], rows[2, 5], rows[3, 5], rows[4] = torch.nan, torch.inf, -torch.inf, torch.nan
    samples = sample(sampler, rows, [Draw(1 + row, Sampling(**settings), (0.9, 0.9), logprobs=1) for row in range(6)])
    assert [each.finite for each in samples] == [True, False, False, False, False, True]
    assert all(0 <= each.token < VOCABULARY for each in samples)
    assert samples[0] == samples[5]
