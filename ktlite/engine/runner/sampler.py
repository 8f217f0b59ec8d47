"""From logits to tokens. It keeps no history: whatever a draw depends on comes with it from the host."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_attention.tokens import PADDING_LANE
from ktlite.engine.runner.graphs import Graphs
from ktlite.family.transfer import Download, Uploader
from ktlite.messages import MAX_LOGPROBS, Logprob, Sampling

_BLOCK = 512  # a draw picks a block and then a token in it, which spares it a scan of the whole vocabulary
_SETTINGS = 7  # of a row: its lane, temperature, top-k, top-p, min-p and two random numbers


class Draw(NamedTuple):
    lane: int
    sampling: Sampling
    uniforms: tuple[float, float]  # random in [0, 1); the same two give the same token in any batch
    offsets: np.ndarray | None = None  # float32 [vocabulary], added to the logits; minus infinity forbids a token
    divisors: np.ndarray | None = None  # float32 [vocabulary], the repetition penalty of each token
    logprobs: int | None = None


UNREAD = Draw(PADDING_LANE, Sampling(temperature=0), (0, 0))  # for a row whose token nobody wants


class Sample(NamedTuple):
    token: int
    finite: bool  # whether the logits were; if not, the token means nothing
    logprob: Logprob | None


class _Adjustment:
    """A value for each logit, on the device. Rows whose draws bring none hold the neutral value."""

    def __init__(self, logits: Tensor, neutral: float, uploader: Uploader) -> None:
        self.values = torch.full_like(logits, neutral)
        self.rows_in_use: set[int] = set()
        self._neutral = neutral
        self._uploader = uploader

    def send(self, rows: Sequence[np.ndarray | None]) -> None:
        given = {row: values for row, values in enumerate(rows) if values is not None}
        for row in self.rows_in_use.difference(given):
            self.values[row].fill_(self._neutral)
        for row, values in given.items():
            self._uploader.send(values, self.values[row])
        self.rows_in_use = set(given)


class Sampler:
    def __init__(self, vocabulary: int, sizes: Sequence[int], lanes: int, uploader: Uploader, graphs: Graphs) -> None:
        """Batches are padded to one of `sizes`."""
        self._sizes = sizes
        self._uploader = uploader
        self._graphs = graphs
        rows = sizes[-1]
        device = uploader.device
        self.logits = torch.zeros(rows, vocabulary, device=device)  # the caller fills the first rows
        self.latest = torch.zeros(lanes, dtype=torch.int32, device=device)  # each lane's last token
        self._offsets = _Adjustment(self.logits, 0, uploader)
        self._divisors = _Adjustment(self.logits, 1, uploader)
        self._settings = torch.zeros(rows, _SETTINGS, device=device)
        self._drawn = torch.zeros(rows, 2, dtype=torch.int32, device=device)  # token, finite
        self.drawn = self._drawn[:, 0]  # each row's last token
        self._reported = torch.zeros(rows, 1 + 2 * min(MAX_LOGPROBS, vocabulary), device=device)
        self._tokens_only = Download(self._drawn)
        self._with_logprobs = Download(self._drawn, self._reported)

    def start(self, draws: Sequence[Draw]) -> Callable[[], list[Sample]]:
        """Queue a draw from each of the first rows of `logits`, and give the function that waits for them.

        That function must be called, if at all, before the next draw is queued.
        """
        size = next(size for size in self._sizes if size >= len(draws))
        settings = np.zeros((size, _SETTINGS), np.float32)
        settings[:, 0] = PADDING_LANE
        for row, (lane, sampling, uniforms, *_) in enumerate(draws):
            top_k = sampling.top_k if 0 < sampling.top_k < self.logits.shape[1] else self.logits.shape[1]
            settings[row] = lane, sampling.temperature, top_k, sampling.top_p, sampling.min_p, *uniforms
        self._uploader.send(settings, self._settings[:size])
        self._offsets.send([draw.offsets for draw in draws])
        self._divisors.send([draw.divisors for draw in draws])

        adjusted = bool(self._offsets.rows_in_use or self._divisors.rows_in_use)
        random = [draw.sampling for draw in draws if draw.sampling.temperature > 0]
        truncated = any(each.top_k > 0 or each.top_p < 1 or each.min_p > 0 for each in random)
        self._graphs.run(self._draw, size, adjusted, bool(random), truncated)
        wanted = [draw.logprobs for draw in draws]
        if all(count is None for count in wanted):
            download = self._tokens_only.start()
        else:
            self._graphs.run(self._report, size)
            download = self._with_logprobs.start()
        return lambda: _samples(wanted, *download.wait())

    def capture(self) -> None:
        for size in self._sizes:
            self._report(size)
            self._graphs.capture(self._report, size)
            for adjusted, random, truncated in product((False, True), repeat=3):
                if random or not truncated:
                    self._draw(size, adjusted, random, truncated)
                    self._graphs.capture(self._draw, size, adjusted, random, truncated)

    def _draw(self, size: int, adjusted: bool, random: bool, truncated: bool) -> None:
        logits = self.logits[:size]
        lanes, temperature, top_k, top_p, min_p, *uniforms = self._settings[:size, :, None].unbind(1)
        self._drawn[:size, 1] = logits.sum(1).isfinite()
        if adjusted:
            divisors = self._divisors.values[:size]
            logits = torch.where(logits > 0, logits / divisors, logits * divisors) + self._offsets.values[:size]
        best, tokens = logits.max(1, keepdim=True)
        if random:
            weights = ((logits - best) / temperature.clamp_min(1e-6)).exp()
            if truncated:
                weights = _truncate(weights, top_k, top_p, min_p)
            tokens = torch.where(temperature > 0, _draw_in_blocks(weights, *uniforms), tokens)
        self._drawn[:size, :1] = tokens
        self.latest.index_copy_(0, lanes[:, 0].long(), self._drawn[:size, 0])

    def _report(self, size: int) -> None:
        self._reported[:size] = logprob_table(self.logits[:size], self._drawn[:size, 0])


def logprob_table(logits: Tensor, tokens: Tensor) -> Tensor:
    """For each row: the token's log-probability, then the best ones, then their tokens."""
    logprobs = logits.log_softmax(1)
    values, best = logprobs.topk(min(MAX_LOGPROBS, logits.shape[1]))
    return torch.cat([logprobs.gather(1, tokens[:, None].long()), values, best.float()], 1)


def read_logprob(row: np.ndarray, alternatives: int) -> Logprob:
    values, tokens = row[1:].reshape(2, -1)[:, :alternatives].tolist()
    return Logprob(float(row[0]), list(zip(map(int, tokens), values, strict=True)))


def _samples(wanted: list[int | None], drawn: np.ndarray, reported: np.ndarray | None = None) -> list[Sample]:
    """`wanted` is each draw's number of alternatives, or None for no log-probability at all."""
    samples = []
    for row, (alternatives, (token, finite)) in enumerate(zip(wanted, drawn.tolist(), strict=False)):
        logprob = None
        if alternatives is not None and reported is not None:
            logprob = read_logprob(reported[row], alternatives)
        samples.append(Sample(token, bool(finite), logprob))
    return samples


def _truncate(weights: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Top-k, then top-p of what is left, then min-p. The largest weight is 1, and ties stay or go together."""
    falling = weights.sort(descending=True).values
    last_of_k = (top_k.long() - 1).clamp_min(0)
    mass = falling.cumsum(1)
    last_of_p = torch.where(top_p < 1, (mass < top_p * mass.gather(1, last_of_k)).sum(1, keepdim=True), last_of_k)
    least = torch.maximum(falling.gather(1, torch.minimum(last_of_k, last_of_p)), min_p)
    return torch.where(weights >= least, weights, 0)


def _draw_in_blocks(weights: Tensor, block_uniform: Tensor, token_uniform: Tensor) -> Tensor:
    blocks = torch.nn.functional.pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    block = _pick(blocks.sum(2), block_uniform)
    token = block * _BLOCK + _pick(blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0], token_uniform)
    return token.clamp_max(weights.shape[1] - 1)


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """In float64, so that rounding cannot land on a weight of zero."""
    mass = weights.cumsum(1, dtype=torch.float64)
    return (mass <= uniform * mass[:, -1:]).sum(1, keepdim=True).clamp_max(weights.shape[1] - 1)
