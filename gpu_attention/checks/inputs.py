"""Seeded random inputs, from which a kernel's check makes its examples."""

import torch
from torch import Tensor

from gpu_attention.tokens import FEW_TOKENS, PADDING_LANE, PAGE_TOKENS, Tokens, pages_for

CLAMPED_GAIN = 16  # inputs this large reach SwiGLU's clamp, which a prompt's may never do
INT8_BLOCK = 32  # inputs that share a scale, where a product rounds them to int8
PREFILL_TOKENS = 80  # more than one tile of tokens, and no multiple of one


class RandomInputs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=dtype, device=self.device)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, dtype=dtype, device=self.device)

    def like(self, tensor: Tensor, rows: int | None = None) -> Tensor:
        """Normal floats, or integers below 256. Strides are kept, since Triton compiles a variant for each kind."""
        shape = (rows or len(tensor), *tensor.shape[1:])
        values = torch.empty_strided(shape, tensor.stride(), dtype=tensor.dtype, device=self.device)
        if tensor.is_floating_point():
            return values.normal_(generator=self._generator)
        return values.random_(0, 256, generator=self._generator)

    def exact_in_int8(self, like: Tensor) -> Tensor:
        """Floats that rounding to int8 leaves as they are: each block is integers up to 127, times a power of two."""
        blocks = self.integers(-127, 128, like.numel() // INT8_BLOCK, INT8_BLOCK)
        blocks[:, 0] = 127
        return (blocks * 2.0 ** self.integers(-7, -4, len(blocks), 1)).view(like.shape).to(like.dtype)

    def on_host(self, tensor: Tensor) -> Tensor:
        """In host memory that the device's kernels can reach."""
        return tensor.cpu().pin_memory() if self.device.type == "cuda" else tensor

    def tokens(self, runs: list[tuple[int, int]], longest: int) -> Tokens:
        """Each run (start, end) has a lane of its own, and its own pages in a random order. They follow page 0."""
        page_counts = [pages_for(end) for _, end in runs]
        pages = 1 + torch.randperm(sum(page_counts), generator=self._generator, device=self.device)
        table = torch.zeros(1 + len(runs), pages_for(longest), dtype=torch.int32, device=self.device)
        columns = []
        for lane, ((start, end), own) in enumerate(zip(runs, pages.split(page_counts), strict=True), PADDING_LANE + 1):
            table[lane, : len(own)] = own
            columns += [(position, start, end, lane) for position in range(start, end)]
        fields = torch.tensor(columns, dtype=torch.int32).T.contiguous().to(self.device)
        positions, starts, ends, lanes = fields
        return Tokens(positions, starts, ends, lanes, table, longest)

    def tokens_like(self, tokens: Tokens, end: int, prefill_tokens: int = PREFILL_TOKENS) -> Tokens:
        """A batch that takes the same path through a kernel, at the end of a context of `end` tokens.

        Half of a decode batch is another, short sequence, which is just filling its first page.
        """
        if len(tokens) > FEW_TOKENS:
            end = max(end, prefill_tokens)
            return self.tokens([(end - prefill_tokens, end)], longest=end)
        short = len(tokens) // 2
        runs = [(end - (len(tokens) - short), end)]
        if short:
            runs.append((PAGE_TOKENS - 1, PAGE_TOKENS - 1 + short))
        # In a graph `longest` is the context limit, well beyond the tokens.
        return self.tokens(runs, longest=2 * max(end, PAGE_TOKENS))


def page_count(tokens: Tokens) -> int:
    return int(tokens.page_table.max()) + 1
