"""Watching the operations of a forward pass: against their twins at start-up, and for NaN on request."""

import inspect
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpu_attention.dense.linear import Matrix
from gpu_attention.kernels import Check, Kernels, declared_kernels
from ktlite.errors import KtliteError
from ktlite.family.batch import Batch
from ktlite.family.contract import Model

log = logging.getLogger(__name__)

CHECKED_PAGES = 32  # a pass that is compared keeps to this many pages, so that no more have to be copied
_SAMPLE_STRIDE = 7
_TOLERANCE = 0.05  # far above rounding, and far below a kernel that is wrong
_BYTE_TOLERANCE = 0.25  # rounding alone changes the low bytes of a packed row's float32 channels


class Watch:
    """`kernels` is the table to build a model with. Unless a watch is on, it only passes calls along."""

    def __init__(self, kernels: Kernels, debug_numerics: bool) -> None:
        self._debug = debug_numerics
        self._compared: set[tuple[Any, ...]] | None = None
        self._long = False
        self._layer: int | None = None  # of a pass that has been finite so far
        self._declared = declared_kernels()
        self.kernels = Kernels(**{name: partial(self._call, name, chosen) for name, chosen in vars(kernels).items()})

    @contextmanager
    def comparing(self, long: bool = False) -> Iterator[None]:
        """Each operation's first call of each shape also runs on its twin, and a difference raises KtliteError.

        Of a `long` prompt only some rows of the dense products are compared, since its twins would not fit the memory.
        """
        self._compared, self._long = set(), long
        try:
            yield
        finally:
            self._compared = None

    def follow(self, model: Model) -> None:
        """Keep count of the model's layers, for `--debug-numerics` to name."""
        if self._debug:
            model.forward = partial(self._counted, model.forward)  # type: ignore[method-assign]

    def _counted(
        self, forward: Callable[[Batch], Generator[None, None, Tensor]], batch: Batch
    ) -> Generator[None, None, Tensor]:
        layers, self._layer = forward(batch), 0
        while True:
            try:
                next(layers)
            except StopIteration as end:
                return end.value
            following = None if self._layer is None else self._layer + 1
            yield  # another pass may run here
            self._layer = following

    def _call(self, name: str, kernel: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._compared is not None and self._is_new(name, kernel, arguments, self._compared):
            return (self._compare_rows if self._long else self._compare)(name, kernel, arguments, options)
        result = kernel(*arguments, **options)
        if self._layer is not None:
            # Pages, rings and pairs also hold rows that are not this pass's.
            adds_to = self._declared[name].adds_to
            written = self._argument(name, adds_to, arguments) if adds_to else result
            if not all(each.isfinite().all() for each in _tensors(written) if each.is_floating_point()):
                log.error("NaN or infinity first appears in layer %d, in the result of %s", self._layer, name)
                self._layer = None
        return result

    def _argument(self, name: str, parameter: str, arguments: tuple[Any, ...]) -> Any:
        return inspect.signature(self._declared[name].twin).bind_partial(*arguments).arguments[parameter]

    def _is_new(self, name: str, kernel: Any, arguments: tuple[Any, ...], seen: set[tuple[Any, ...]]) -> bool:
        declared = self._declared[name]
        if declared.check is None or kernel is declared.twin or (self._long and not declared.check.by_rows):
            return False
        matrices = [each.values for each in arguments if isinstance(each, Matrix)]
        tensors = [*_tensors(arguments), *matrices]
        kind = (name, len(tensors[0]), *((each.dtype, each.shape[1:]) for each in tensors))
        kind += tuple(map(len, matrices))
        is_new = kind not in seen
        seen.add(kind)
        return is_new

    def _compare_rows(self, name: str, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        expected = self._declared[name].twin(arguments[0][::_SAMPLE_STRIDE], *arguments[1:], **options)
        result = kernel(*arguments, **options)
        require_close(f"The kernel {name}", result[::_SAMPLE_STRIDE], expected)
        return result

    def _compare(self, name: str, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        check = self._declared[name].check or Check()
        written = list(_tensors(self._argument(name, check.writes, arguments))) if check.writes else []
        if check.paged:
            written = [written[0][:CHECKED_PAGES]]
        before = [each.clone() for each in written]
        expected = list(_tensors(self._declared[name].twin(*arguments, **options)))
        after_twin = [each.clone() for each in written]
        for target, original in zip(written, before, strict=True):
            target.copy_(original)
        result = kernel(*arguments, **options)

        pairs = list(zip(_tensors(result), expected, strict=True))
        for got, want, original in zip(written, after_twin, before, strict=True):
            changed = _differs(got, original) | _differs(want, original)
            pairs.append((got[changed], want[changed]))
        for got, want in pairs:
            require_close(f"The kernel {name}", got, want)
        return result


def require_close(what: str, got: Tensor, want: Tensor) -> None:
    tolerance = _TOLERANCE
    if got.is_floating_point():
        if not want.float().norm().isfinite():
            return  # the weights overflow, which is no fault of the kernel's, and is caught at the logits
        error = float((got.float() - want.float()).norm() / want.float().norm().clamp_min(1e-30))
    elif got.dim() == 2 and got.dtype == torch.int32:  # sorted choices, of which one near tie would shift many
        error = float((got[:, :, None] != want[:, None]).all(2).float().mean())
    else:  # in packed rows a twin's zeros include the padding, which kernels do not write
        error = float(((got != want) & (want != 0)).sum()) / max(got.numel(), 1)
        if got.dtype == torch.uint8:
            tolerance = _BYTE_TOLERANCE
    if not error <= tolerance:
        raise KtliteError(
            f"{what} fails its check on this machine: it is {error:.0%} from its plain twin. Serving would give wrong "
            "answers. Please report this with the output of `ktlite doctor`; another version of Triton may help."
        )


def _differs(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from _tensors(each)
