"""Experts computed in the calling process: the scheduler's hot experts when there is no GPU."""

from itertools import accumulate

import numpy as np

from cpu_experts.compiling.native import entry, inner
from cpu_experts.crew import Crew, together
from cpu_experts.kernels.job import PoolJob, Slices, create_job
from cpu_experts.kernels.stages import plan, work
from cpu_experts.layout import ExpertLayout
from cpu_experts.tiers import Tier


class LocalExperts:
    """`memory` is uint8 [slots, expert_bytes]. Its contents may change between calls. For one thread at a time."""

    def __init__(self, memory: np.ndarray, layout: ExpertLayout, tier: Tier, crew: Crew) -> None:
        if memory.dtype != np.uint8 or memory.shape[1:] != (layout.expert_bytes,) or not memory.flags.c_contiguous:
            raise ValueError(
                f"slots must be contiguous uint8 [n, {layout.expert_bytes}], not {memory.dtype} {memory.shape}"
            )
        self._memory = memory
        self._layout = layout
        self._tier = Tier(tier)
        self.crew = crew
        self._reserve(1, 1)
        # Compiles now, so that no request has to wait for it.
        self.compute(np.zeros((1, layout.hidden), np.float32), np.full((1, 1), -1), np.zeros((1, 1)))

    def compute(self, x: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """x [T, hidden], slots [T, k] with -1 to skip, and weights [T, k], to the weighted sum, float32 [T, hidden]."""
        if slots.ndim != 2 or weights.shape != slots.shape or x.shape != (len(slots), self._layout.hidden):
            raise ValueError(f"tokens {x.shape}, slots {slots.shape} and weights {weights.shape} do not fit together")
        tokens, top_k = slots.shape
        if tokens > self._tokens or top_k > self._top_k:
            self._reserve(max(tokens, self._tokens), max(top_k, self._top_k))
        crew = self.crew
        inputs = crew.plain(x, np.float32), crew.plain(slots, np.int32), crew.plain(weights, np.float32)
        parts = [np.empty(x.shape, np.float32) for _ in self._jobs]
        for job, out in zip(self._jobs, parts, strict=True):
            crew.run(self._compute_slice, job, *inputs, out)
        for part in parts[1:]:
            crew.run(np.add, parts[0], part, parts[0])
        return parts[0]

    def _compute_slice(
        self, job: PoolJob, x: np.ndarray, slots: np.ndarray, weights: np.ndarray, out: np.ndarray
    ) -> None:
        if not _compute(self.crew.signals, job, x, slots, weights, out):
            raise ValueError(f"slots must be -1 or below {len(self._memory)}, not {slots.min()} to {slots.max()}")

    def _reserve(self, tokens: int, top_k: int) -> None:
        self._tokens = tokens
        self._top_k = top_k
        self._jobs = []
        ranks = np.arange(len(self._memory), dtype=np.int32)
        for part, start in enumerate(accumulate(self._layout.slice_bytes[:-1], initial=0)):
            slices = Slices(self._layout, self._memory[:, start:])
            self._jobs.append(create_job([slices], ranks, part, self._tier, self.crew.size, tokens, top_k))


@inner
def _work(thread: int, job: PoolJob, out: np.ndarray) -> None:
    work(job, thread, out)


_share = together(_work)


@entry
def _compute(
    signals: np.ndarray, job: PoolJob, x: np.ndarray, slots: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> bool:
    if not plan(job, x, slots, weights):
        return False
    _share(signals, (job, out))
    return True
