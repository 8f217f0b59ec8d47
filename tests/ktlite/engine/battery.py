"""What every family has to pass: each way to a position's logits gives those of transformers.

Parametrise a test by `CHECKS`, and call each with an engine that was started with `SETTINGS`, and a `Reference`.
"""

from typing import NamedTuple

import torch

from tests.checkpoints import random_ids
from tests.ktlite.engine.harness import largest_error
from tests.ktlite.engine.test_speculating import Oracle, speculate

SETTINGS = {"speculate": "lookup"}
TOLERANCE = 1e-4


class Reference(NamedTuple):
    """A long text, one that parts from it in the second page, and a short one. With the logits after each token."""

    texts: list[list[int]]
    logits: list[torch.Tensor]

    @classmethod
    def of(cls, model):
        """`model` is transformers'."""
        long = random_ids(300)
        texts = [long, long[:150] + random_ids(50, seed=1), random_ids(30, seed=2)]
        return cls(texts, [model(input_ids=torch.tensor([text]), use_cache=False).logits[0] for text in texts])

    def assert_matches(self, harness, name, text):
        """From where the cache ended. Rejected drafts may have left rows past the text."""
        assert harness.outputs[name][-1].finish == "length", harness.outputs[name][-1].error
        expected = self.logits[text][harness.cached(name) :]
        assert largest_error(harness.logits(name)[: len(expected)], expected) < TOLERANCE


def _follow(harness, reference, text, prefilled, drafter=None):
    speculation = speculate(harness, drafter)
    name = harness.follow(reference.texts[text], prefilled)
    harness.run()
    reference.assert_matches(harness, name, text)
    return name, speculation


def whole(harness, reference):
    _follow(harness, reference, 0, 300)


def in_odd_chunks(harness, reference):
    for tokens, text in (77, 0), (7, 2):
        harness.cut_chunks(tokens)
        _follow(harness, reference, text, len(reference.texts[text]))


def decoded(harness, reference):
    """From the first token, and across the end of a page."""
    _follow(harness, reference, 2, 1)
    _follow(harness, reference, 0, 250)


def batched(harness, reference):
    speculate(harness)
    names = [harness.follow(text, len(text) - 25, use_cache=False) for text in reference.texts]
    harness.run()
    for text, name in enumerate(names):
        reference.assert_matches(harness, name, text)


def after_cache_hits(harness, reference):
    """The whole text again, and the one that parts from it. A family with snapshots learns of that place first."""
    _follow(harness, reference, 0, 290)
    name, _ = _follow(harness, reference, 0, 295)
    assert harness.cached(name) == 256
    _follow(harness, reference, 1, 195)
    name, _ = _follow(harness, reference, 1, 195)
    assert harness.cached(name) == 128


def after_accepted_and_rejected_drafts(harness, reference):
    """Then a cache hit on the page that they filled."""
    oracle = Oracle(reference.texts[:1], is_wrong=lambda position: position % 9 in (2, 3))
    _, speculation = _follow(harness, reference, 0, 230, oracle)
    assert 30 < speculation.accepted < speculation.drafted
    name, _ = _follow(harness, reference, 0, 295)
    assert harness.cached(name) == 256


CHECKS = [whole, in_odd_chunks, decoded, batched, after_cache_hits, after_accepted_and_rejected_drafts]
