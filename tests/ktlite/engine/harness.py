"""Drives a real engine in this process, and records the logits that it computes."""

import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from ktlite.config import load_config
from ktlite.engine.assembly import open_engine
from ktlite.messages import Generate, Sampling

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
torch.set_num_threads(1)  # the tensors are tiny, and spinning threads would hold up the pools


class Forced:
    """A grammar that allows just one reply, which makes decoding follow given tokens."""

    def __init__(self, grammar, stop_tokens):
        self.tokens = [int(word) for word in reversed(grammar.split())]

    def keep_spare(self, compiler):
        pass

    def fill_mask(self, out):
        out[:] = 0
        out.view(np.uint32)[self.tokens[-1] // 32] = 1 << self.tokens[-1] % 32

    def accept(self, token):
        assert token == self.tokens.pop()


class ForcedGrammars:
    start = Forced


class Harness:
    def __init__(self, engine):
        self.engine = engine
        self.outputs = defaultdict(list)
        self._rows = defaultdict(dict)  # request id -> position -> logits
        self._names = []
        self._planned_chunk = engine._prefilling.chunk_tokens
        engine._grammars = ForcedGrammars()
        self._record()

    def reset(self):
        """For another test: no request, nothing cached and nothing recorded. Only the experts stay where they are."""
        for name in self._names:
            self.engine.abort(name)
        self.run()
        self.flush_device()
        self.cut_chunks(self._planned_chunk)
        for record in (self._names, self.outputs, self._rows):
            record.clear()

    def flush_device(self):
        """Evict everything, and overwrite it with NaN so that only a lower tier can supply it."""
        cache, state = self.engine.scheduler.cache, self.engine.runner.state
        while self.engine.rest():
            pass
        pages, snapshots = cache.allocate(cache.available_pages), list(iter(cache.reserve_snapshot, None))
        state.pages[1:] = state.snapshots[:] = 0xFF
        cache.release(pages)
        for slot in snapshots:
            cache.discard_snapshot(slot)

    def cut_chunks(self, tokens):
        """As `prefill_chunk` would, without another start."""
        assert tokens <= self._planned_chunk
        self.engine._prefilling.chunk_tokens = tokens

    def add(self, prompt, max_tokens=1, *, forced=None, **fields):
        name = f"r{len(self._names)}"
        self._names.append(name)
        if forced:
            max_tokens, fields["grammar"] = len(forced), " ".join(map(str, forced))
        fields.setdefault("sampling", Sampling(temperature=0))
        self.engine.add(Generate(id=name, prompt=list(prompt), max_tokens=max_tokens, **fields))
        return name

    def follow(self, ids, prefilled, **fields):
        """Prefill some of the ids and decode the rest, so that there are logits after every one."""
        return self.add(ids[:prefilled], forced=[*ids[prefilled:], 0], **fields)

    def step(self):
        for output in self.engine.step():
            self.outputs[output.id].append(output)

    def run(self, until=lambda: False):
        while self.engine.has_work and not until():
            self.step()
        if not self.engine.has_work:
            self.engine.rest()
            assert self.engine.scheduler.cache.held_pages == 0

    def generate(self, prompt, max_tokens, **fields):
        name = self.add(prompt, max_tokens, **fields)
        self.run()
        return self.tokens(name)

    def tokens(self, name):
        return [token for output in self.outputs[name] for token in output.tokens]

    def cached(self, name):
        return self.outputs[name][0].cached_tokens

    def logits(self, name):
        """From the first position that was computed and not taken from the cache."""
        rows = self._rows[name]
        return torch.stack([rows[position] for position in range(min(rows), max(rows) + 1)])

    def logits_of(self, ids, prefilled=None, **fields):
        name = self.follow(ids, prefilled or len(ids), **fields)
        self.run()
        assert self.outputs[name][-1].finish == "length", self.outputs[name][-1].error
        return self.logits(name)

    def _record(self):
        runner = self.engine.runner
        prefill, decode = runner.prefiller.forward, runner.decoder.start

        def keep(lane, start, logits):
            # A copy queued behind the step, so that recording does not take the overlap of steps away.
            name = next(each.request.id for each in self.engine.scheduler.running if each.lane == lane)
            self._rows[name].update(enumerate(logits.clone(), start))

        def recorded_prefill(chunks):
            outputs = yield from prefill(chunks)
            for chunk, hidden in zip(chunks, outputs, strict=True):
                if chunk.next_needed is None:
                    keep(chunk.lane, chunk.start, runner.prefiller.logits(hidden))
                elif not chunk.following:  # a short prefill has logits only for a prompt's last token
                    keep(chunk.lane, chunk.start + len(hidden) - 1, runner.prefiller.logits(hidden[-1:]))
            return outputs

        def recorded_decode(feeds, *options):
            forward, row = decode(feeds, *options), 0
            for lane, start, ids in feeds:
                keep(lane, start, runner.sampler.logits[row : (row := row + len(ids))])
            return forward

        runner.prefiller.forward, runner.decoder.start = recorded_prefill, recorded_decode


@contextmanager
def running(folder, numerics=None, **settings):
    defaults = {"device": "cpu", "precision": "reference", "in_process": True, "max_model_len": 1024, "cpu_threads": 1}
    config = load_config(**{**defaults, "gpu_experts": 2, "max_num_seqs": 4, "speculate": "off", **settings})
    with tempfile.TemporaryDirectory() as sockets, open_engine(config, folder, Path(sockets), numerics) as engine:
        engine.runner.state.pages[1:] = 0xFF  # NaN in every format: nothing may read what it has not written
        engine.runner.state.snapshots[:] = 0xFF
        yield Harness(engine)


class SharedEngine(ExitStack):
    """Hands out the last engine again, after a reset, for as long as tests ask for the same start.

    It keeps only one, because an engine on a GPU claims the card and confines the process to some of the cores.
    """

    _start = None

    def __call__(self, start, *arguments, **settings):
        """`start` is `running`, or a model's. The cache gets no RAM, which a reset would not empty."""
        last, self._start = self._start, None  # an engine that fails here is not handed out again
        if last == (start, arguments, settings):
            self._harness.reset()
        else:
            self.close()
            self._harness = self.enter_context(start(*arguments, **settings, cache_ram=0))
        self._start = start, arguments, settings
        return self._harness


def largest_error(logits, expected):
    return (logits.cpu()[:, : expected.shape[1]] - expected).abs().max().item()


def median_error(logits, expected):
    difference = logits.cpu()[:, : expected.shape[1]] - expected.float()
    return (difference.norm(dim=1) / expected.float().norm(dim=1)).median().item()
