"""Small arrays between the host and the device, without waiting for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gpu_attention.kernels import Kernels

_HALF_WORDS = 1 << 21


class Uploader:
    """Sends through two halves of a pinned buffer. A half is reused once the device has read all of it."""

    def __init__(self, device: torch.device, kernels: Kernels) -> None:
        self.device = device
        self._kernels = kernels
        self._halves = torch.empty(2, _HALF_WORDS, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._read = [torch.get_device_module(device).Event() for _ in self._halves]
        self._half = 0
        self._used = 0  # words of that half

    def send(self, values: np.ndarray, target: Tensor) -> None:
        """In stream order. Both sides have 4-byte elements, and `target` is contiguous."""
        words = values.reshape(-1).view(np.int32)
        target = target.view(-1).view(torch.int32)
        for first in range(0, len(words), _HALF_WORDS):
            part = words[first : first + _HALF_WORDS]
            staged = self._reserve(len(part))
            staged.numpy()[:] = part
            self._kernels.copy_words(staged, target[first : first + len(part)])

    def integers(self, values: np.ndarray | Sequence[int]) -> Tensor:
        array = np.ascontiguousarray(values, np.int32)
        target = torch.empty(array.shape, dtype=torch.int32, device=self.device)
        self.send(array, target)
        return target

    def _reserve(self, words: int) -> Tensor:
        if self._used + words > _HALF_WORDS:
            self._read[self._half].record()
            self._half = 1 - self._half
            self._used = 0
            self._read[self._half].synchronize()
        self._used += words
        return self._halves[self._half, self._used - words : self._used]


class Download:
    """Pinned room for copies of some tensors, which can be taken again and again."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors
        self._copies = [torch.empty(each.shape, dtype=each.dtype, pin_memory=each.is_cuda) for each in tensors]
        self._done = torch.get_device_module(tensors[0].device).Event()

    def start(self) -> "Download":
        """Copy the tensors as they will be when the work queued so far is done."""
        for copy, tensor in zip(self._copies, self._tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        self._done.record()
        return self

    def wait(self) -> list[np.ndarray]:
        """The arrays last until the next `start`."""
        self._done.synchronize()
        return [copy.numpy() for copy in self._copies]
