"""Handing the GPU's memory back for a while."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ktlite.errors import KtliteError
from ktlite.plan.machine import GB

_GRAPH_BYTES = 256 << 20  # for capturing the graphs. The plan leaves more than this free


class GpuMemory:
    """The lasting tensors lose their storage's bytes and get new ones, so their views stay valid.

    Their contents and addresses do not last: nothing may touch them meanwhile, and no graph may outlive a release.
    """

    def __init__(self, lasting: Iterable[Tensor]) -> None:
        """Make it while everything is loaded."""
        self._sizes = [(tensor.untyped_storage(), tensor.untyped_storage().nbytes()) for tensor in lasting]
        self._needed = torch.cuda.memory_allocated() + _GRAPH_BYTES

    def release(self) -> None:
        """With those of all tensors that have been dropped."""
        for storage, _ in self._sizes:
            storage.resize_(0)
        # A workspace may lie in a large block of the allocator's, and would keep all of it.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    def take_back(self) -> None:
        free, _ = torch.cuda.mem_get_info()
        if free < self._needed:
            raise KtliteError(
                f"It needs {self._needed / GB:.1f} GB of GPU memory, and {free / GB:.1f} GB is free. "
                "See with nvidia-smi what else uses the card, and try again."
            )
        for storage, size in self._sizes:
            storage.resize_(size)
