import numpy as np
import pytest

from ktlite.experts.guessing import GuessPolicy
from ktlite.tools.synthetic import write_checkpoint
from tests.checkpoints import random_ids, transformers_logits, write_granite
from tests.ktlite.engine.harness import DEVICES, largest_error, running

LAYERS = 4


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Its guesses are exact."""
    return write_checkpoint(tmp_path_factory.mktemp("exact"), "tiny", layers=LAYERS, guess_accuracy=1)


def share_of_steps_that_guess(policy, useful, steps=3000):
    guessed = 0
    for _ in range(steps):
        if policy.next_step_guesses():
            policy.observe(useful)
            guessed += 1
    return guessed / steps


def test_guessing_pauses_while_it_does_not_pay_and_comes_back():
    policy = GuessPolicy()
    assert share_of_steps_that_guess(policy, 0.8) == 1
    assert share_of_steps_that_guess(policy, 0.1) < 0.15
    assert share_of_steps_that_guess(policy, 0.8) > 0.9


@pytest.mark.parametrize("device", DEVICES)
def test_exact_guesses_name_the_misses_also_after_a_sleep(counting, device):
    settings = {"gpu_experts": 8, "placement": "static", "speculate": "off", "pcie_share": 0}
    with running(counting, device=device, dispatch="doorbell", **settings) as harness:
        runner = harness.engine.runner
        runner.unload()
        runner.reload()
        guesser = runner.experts.decode.guesser
        harness.generate([50], 2)  # on a CPU, the first step finds the gates
        before = guesser.useful
        misses = []
        runner.experts.on_step = lambda experts, missed: misses.append(missed[1:].sum((1, 2)))
        assert harness.generate([100], 9) == list(range(101, 110))
    assert guesser.useful - before == np.minimum(misses, 2).sum() > 0


@pytest.mark.parametrize("device", DEVICES)
def test_guesses_leave_the_logits_alone(tmp_path, device):
    folder = write_granite(tmp_path, num_hidden_layers=LAYERS)
    texts = [random_ids(30), random_ids(60)[30:]]
    with running(folder, device=device, dispatch="doorbell", gpu_experts=2, pcie_share=0.5) as harness:
        names = [harness.follow(ids, 5) for ids in texts]
        harness.run()
        assert harness.engine.runner.experts.decode.guesser.useful > 10
        for name, ids in zip(names, texts, strict=True):
            assert largest_error(harness.logits(name), transformers_logits(folder, ids)) < 1e-4


@pytest.mark.parametrize("settings", [{"prefetch": "off"}, {"dispatch": "zmq"}, {"gpu_experts": 10}])
def test_nothing_is_guessed_where_it_is_unwanted_or_useless(granite_folder, settings):
    with running(granite_folder, **{"dispatch": "doorbell", "gpu_experts": 2} | settings) as harness:
        harness.generate([5], 4)
        experts = harness.engine.runner.experts
        assert experts.decode.guesser is None
        assert (experts.host.mailbox.guesses == -1).all()
