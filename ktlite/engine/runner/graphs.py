"""Work of fixed shape, replayed from CUDA graphs."""

from collections.abc import Callable, Hashable

import torch


class Graphs:
    """Runs work directly until it has been captured. All graphs share scratch memory, so they must run in turn."""

    def __init__(self) -> None:
        self._captured: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, work: Callable[..., None], *arguments: Hashable) -> None:
        graph = self._captured.get((work, arguments))
        if graph is None:
            work(*arguments)
        else:
            graph.replay()

    def capture(self, work: Callable[..., None], *arguments: Hashable) -> None:
        """The work must have run once, so that its kernels are loaded, and leave its results in lasting tensors."""
        pool = next((graph.pool() for graph in self._captured.values()), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            work(*arguments)
        self._captured[work, arguments] = graph
