"""Whatever the drafts are, a reply is the one that plain decoding gives."""

import itertools
from collections import Counter

import pytest
import torch

from ktlite.engine.speculation.drafters import HeadDrafter, Proposal
from ktlite.engine.speculation.policy import DraftPolicy
from ktlite.messages import Sampling
from ktlite.tools.synthetic import write_checkpoint
from tests.checkpoints import random_ids, write_v4
from tests.ktlite.engine.harness import DEVICES, largest_error, running

LOOKUP = {"speculate": "lookup", "max_num_seqs": 8}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def counting_models(tmp_path_factory):
    """They count upwards, and seven in ten of their heads' drafts are right."""
    settings = {"layers": 1, "experts": 8, "draft_accuracy": 0.7}
    return {kind: write_checkpoint(tmp_path_factory.mktemp(kind), draft=kind, **settings) for kind in ("mtp", "dspark")}


class Eager(DraftPolicy):
    """Checks as many drafts as fit, whatever they cost."""

    def wants_drafts(self, sequences):
        return True

    def width(self, confidences, most_tokens):
        return most_tokens // len(confidences) - 1

    def record_step(self, *measured):
        pass


class Settled(Eager):
    """Never waits for the drafts, if the device can make them ahead."""

    def __init__(self, most):
        super().__init__()
        self.most = most

    def settled_width(self, sequences):
        return min(self.most, 16 // sequences - 1)


class Oracle:
    """Knows the replies, and is wrong at the given positions."""

    def __init__(self, texts, is_wrong):
        self.texts, self.is_wrong = texts, is_wrong

    def may_propose(self, sequence):
        return True

    def propose(self, sequences):
        proposals = []
        for sequence in sequences:
            text, first = next(t for t in self.texts if t[:5] == sequence.tokens[:5]), len(sequence.tokens)
            drafts = [(token + self.is_wrong(at)) % 300 for at, token in enumerate(text[first : first + 5], first)]
            proposals.append(Proposal(drafts, [0.9] * len(drafts)))
        return proposals

    def propose_ahead(self, sequences):
        return None


def head_of(harness, ahead=True):
    return HeadDrafter(harness.engine.runner, ahead)


def speculate(harness, drafter=None, policy=None):
    speculation = harness.engine.speculation
    speculation.policy, speculation.drafter = policy or Eager(), drafter
    speculation.drafted = speculation.accepted = 0
    return speculation


@pytest.mark.parametrize("family", ["v4", "granite"])
def test_a_rejection_at_every_position(shared_engine, request, family, device):
    prompt = random_ids(20)
    harness = shared_engine(running, request.getfixturevalue(f"{family}_folder"), device=device, **LOOKUP)
    speculate(harness)
    reply = harness.generate(prompt, 140, use_cache=False)
    plain = harness.logits("r0")
    # Between them, the runs meet a wrong draft at every position, after none or several right ones.
    for run, (period, phase) in enumerate([(1, 0), (4, 3), (1000, 0)], 1):
        oracle = Oracle([prompt + reply], lambda at, period=period, phase=phase: at % period == phase)
        speculation = speculate(harness, oracle)
        assert harness.generate(prompt, 140) == reply
        assert largest_error(harness.logits(f"r{run}")[: len(plain)], plain.cpu()) < 1e-4
        assert speculation.accepted == pytest.approx(139 * (1 - 1 / min(period, 6)), abs=3)

    # The snapshot at 128 was taken with drafts beyond it in the rings.
    name = harness.follow(prompt + reply[:-1], 150)
    harness.run()
    assert harness.cached(name) == 128
    assert largest_error(harness.logits(name)[: len(plain) - 128], plain[128:].cpu()) < 1e-4


def test_batches_with_seeds_penalties_grammars_and_stops(shared_engine, granite_folder, device):
    prompts = [random_ids(9 + seed, seed) for seed in range(4)]
    requests = [
        {"sampling": Sampling(seed=1, top_k=20), "logprobs": 2},
        {"sampling": Sampling(seed=2, frequency_penalty=0.5, repetition_penalty=1.3)},
        {"forced": random_ids(30, 9)},
        {"sampling": Sampling(seed=3, logit_bias={7: 9.0}), "stop_tokens": [7], "min_tokens": 13},
    ]

    def replies(harness):
        names = [harness.add(prompt, 30, **fields) for prompt, fields in zip(prompts, requests, strict=True)]
        harness.run()
        chosen = [each.chosen for output in harness.outputs[names[0]] for each in output.logprobs]
        return [harness.tokens(name) for name in names], chosen

    harness = shared_engine(running, granite_folder, device=device, **LOOKUP)
    speculate(harness)
    plain, plain_logprobs = replies(harness)
    texts = [prompt + reply for prompt, reply in zip(prompts, plain, strict=True)]
    speculation = speculate(harness, Oracle(texts, lambda at: at % 7 == 0))
    drafted, logprobs = replies(harness)
    assert drafted == plain
    assert logprobs == pytest.approx(plain_logprobs, abs=1e-4)
    assert 13 < len(plain[3]) < 30
    assert 40 < speculation.accepted < speculation.drafted


def test_sampling_keeps_the_models_distribution(shared_engine, granite_folder, monkeypatch):
    """The second token is always drafted as the likeliest one, and must be drawn no more often for it."""
    prompt, runs = random_ids(6), 400
    harness = shared_engine(running, granite_folder, device="cpu", **LOOKUP)
    speculate(harness)
    expected = harness.logits_of([*prompt, 5])[-1].div(0.5).softmax(0)
    speculation = speculate(harness, Oracle([[*prompt, 5, int(expected.argmax()), 0]], lambda at: False))
    monkeypatch.setattr(harness.engine._grammars, "start", lambda *_: FirstToken())
    names = [harness.add(prompt, 3, grammar="5", sampling=Sampling(temperature=0.5, seed=n)) for n in range(runs)]
    harness.run()
    counts = Counter(harness.tokens(name)[1] for name in names)
    shares, likeliest = expected.topk(7)
    seen = torch.tensor([counts[token] for token in likeliest.tolist()])
    seen, due = torch.cat([seen, runs - seen.sum()[None]]), runs * torch.cat([shares, 1 - shares.sum()[None]])
    assert ((seen - due) ** 2 / due).sum() < 24.3  # chi-squared with 7 degrees of freedom, at p = 0.001
    assert speculation.accepted == counts[int(likeliest[0])] > 0


class FirstToken:
    """A grammar that begins with token 5, and then allows anything."""

    begun = False

    def fill_mask(self, out):
        out[:] = -self.begun
        out[0] |= 1 << 5

    def accept(self, token):
        self.begun = True


def test_the_policy_hears_of_the_misses_that_plain_steps_would_have_had(shared_engine, v4_folder):
    prompts, policy, heard = [random_ids(9, seed) for seed in range(2)], Eager(), []
    policy.record_step = lambda sequences, drafts, tokens, misses, *seconds: heard.append(misses)
    harness = shared_engine(running, v4_folder, speculate="lookup", placement="static", gpu_experts=6)
    speculate(harness)
    texts = [prompt + harness.generate(prompt, 20) for prompt in prompts]
    experts = harness.engine.runner.experts
    plain = experts.uses - experts.hits
    speculate(harness, Oracle(texts, lambda at: at % 3 == 0), policy)
    for prompt in prompts:
        harness.add(prompt, 20)
    harness.run()
    assert 0 < sum(heard) == plain < experts.uses - experts.hits - plain


DSPARK = {"dspark_target_layer_ids": [0, 2], "dspark_markov_rank": 32, "dspark_noise_token_id": 299}


@pytest.mark.parametrize(("blocks", "keys"), [(1, {}), (3, DSPARK)], ids=["mtp", "dspark"])
def test_draft_heads_do_not_change_replies(shared_engine, tmp_path, device, blocks, keys):
    folder = write_v4(tmp_path, compress_ratios=[0, 4, 128] + [0] * blocks, **keys)
    harness = shared_engine(running, folder, device=device, speculate="auto")
    head, replies, drafted = head_of(harness), [], 0
    for drafter, policy in ((None, None), (head, None), (head, Settled(1))):
        speculation = speculate(harness, drafter, policy)
        names = [harness.add(random_ids(120 + seed, seed), 6 + 3 * seed) for seed in range(4)]
        harness.run()
        replies.append([harness.tokens(name) for name in names])
        drafted += speculation.drafted
    assert harness.engine.runner.experts.slots.placement.scores[-12:].any()
    assert replies[0] == replies[1] == replies[2]
    assert drafted >= 60


@pytest.mark.parametrize(("kind", "width"), [("mtp", 1), ("dspark", 5)])
def test_drafts_made_ahead_are_those_made_after_waiting(shared_engine, counting_models, device, kind, width):
    def drafts(head, policy):
        speculation, seen = speculate(harness, head, policy), []
        policy.record_drafts = lambda confidences, outcomes: seen.append((confidences, outcomes))
        names = [harness.add(range(first, first + 110), 30, use_cache=False) for first in (100, 400)]
        harness.run()
        assert [harness.tokens(name) for name in names] == [list(range(210, 240)), list(range(510, 540))]
        assert not speculation.in_flight
        return [outcomes for _, outcomes in seen], [each for confidences, _ in seen for each in confidences]

    harness = shared_engine(running, counting_models[kind], device=device, speculate=kind)
    outcomes, confidences = drafts(head_of(harness), Settled(width))
    assert drafts(head_of(harness, ahead=False), Eager()) == (outcomes, pytest.approx(confidences, abs=1e-5))
    assert {outcome for each in outcomes for outcome in each} == {True, False}


@pytest.mark.parametrize("period", [4, 5], ids=["a check", "a draft pass"])
def test_a_pass_that_a_pool_fails_is_run_again(shared_engine, counting_models, monkeypatch, device, period):
    harness = shared_engine(running, counting_models["dspark"], device=device, speculate="dspark")
    speculate(harness, head_of(harness), Settled(5))
    decode, passes = harness.engine.runner.experts.decode, itertools.count(1)
    read = decode.read
    monkeypatch.setattr(decode, "read", lambda *record: read(*record) if next(passes) % period else None)
    assert harness.generate(range(100, 220), 30) == list(range(220, 250))
    assert next(passes) > 3 * period
