"""Decode without a GPU: replaying a pass's compiled calls, as a GPU replays a CUDA graph.

For a small model the Python between the kernels takes a third of a step, and only one core can work on it.
"""

import logging
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cpu_experts.crew import Call, Crew
from ktlite.engine.runner.decode import exhaust
from ktlite.family.batch import Batch, RoutedExperts

log = logging.getLogger(__name__)

_MOST_TOKENS = 6  # a sequence with its drafts. A graph keeps every layer's activations, and wider steps gain less
# Operations whose results last from step to step, unless they make a copy.
_VIEWS = {"__get__", "__getitem__", "__len__", "flatten", "is_contiguous", "numel", "numpy", "view"}


@runtime_checkable
class Replayable(Protocol):
    """A model whose forward pass comes in two parts, of which the second reads no token ids."""

    def embed(self, ids: Tensor) -> Tensor: ...

    def run_layers(self, embeddings: Tensor, batch: Batch, /) -> Generator[None, None, Tensor]: ...


class _Graph(NamedTuple):
    embeddings: Tensor  # to be filled before the calls
    calls: list[Call]
    hidden: Tensor  # their result


class CpuGraphs:
    def __init__(self, model: Replayable, crew: Crew, decode_experts: RoutedExperts) -> None:
        """`decode_experts` mark a decode step, whose other inputs always lie in the same memory."""
        self._model = model
        self._crew = crew
        self._decode_experts = decode_experts
        self.graphs: dict[int, _Graph | None] = {}  # by tokens. None if such a pass cannot be replayed

    def forward(self, batch: Batch) -> Generator[None, None, Tensor]:
        """In place of the model's. The first step of each size is captured as it runs."""
        embeddings = self._model.embed(batch.ids)
        tokens = len(embeddings)
        if batch.experts is self._decode_experts and tokens <= _MOST_TOKENS:
            if tokens not in self.graphs:
                return self._capture(embeddings, batch)
            if graph := self.graphs[tokens]:
                graph.embeddings.copy_(embeddings)
                for function, arguments in graph.calls:
                    function(*arguments)
                return graph.hidden
        return (yield from self._model.run_layers(embeddings, batch))

    def _capture(self, embeddings: Tensor, batch: Batch) -> Tensor:
        with self._crew.recording() as calls, _TorchOperations(calls) as operations:
            hidden = exhaust(self._model.run_layers(embeddings, batch))
        if operations.unrecorded:
            log.debug("Decode is not replayed, since it needs torch's %s", ", ".join(sorted(operations.unrecorded)))
            self.graphs[len(embeddings)] = None
        else:
            self.graphs[len(embeddings)] = _Graph(embeddings, calls, hidden)
        return hidden


class _TorchOperations(TorchFunctionMode):
    """Records the zeroing of a buffer, and notes any other work of torch's, which a replay would leave out."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self.unrecorded: set[str] = set()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is torch.zeros_like:
            self._calls.append((result.numpy().fill, (0,)))
        elif function.__name__ not in _VIEWS or (isinstance(result, Tensor) and not _share_memory(result, args[0])):
            self.unrecorded.add(function.__name__)
        return result


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
