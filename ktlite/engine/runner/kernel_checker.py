"""Checking the operations of a forward pass: against their twins at start-up, and for NaN on request."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpu_attention.checks import comparison
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.kernels import Arguments, Check, Kernels, declared_kernels
from ktlite.errors import KtliteError
from ktlite.family.batch import Batch
from ktlite.family.contract import Model

log = logging.getLogger(__name__)

CHECKED_PAGES = 32  # a pass that is compared keeps to this many pages, so that no more have to be copied
NOT_FINITE = "The model gives NaN or infinity on its first tokens. `--debug-numerics` names where."


@dataclass
class _Progress:
    """Of a comparison: which variants of which kernels have passed."""

    long: bool
    on_examples: set[tuple[Any, ...]] = field(default_factory=set)
    on_a_call: set[tuple[Any, ...]] = field(default_factory=set)


class KernelChecker:
    """`kernels` is the table to build a model with. Unless a check is on, it only passes calls along."""

    def __init__(self, kernels: Kernels, debug_numerics: bool, is_dry: bool = False) -> None:
        """In a dry run the kernels do nothing, so each only gets its examples, and no twin runs."""
        self.is_dry = is_dry
        self._chosen = kernels
        self._debug = debug_numerics
        self._progress: _Progress | None = None
        self._layer: int | None = None  # of a pass that has been finite so far
        self._declared = declared_kernels()
        self.kernels = Kernels(**{name: partial(self._call, name) for name in vars(kernels)})

    @contextmanager
    def comparing(self, long: bool = False) -> Iterator[None]:
        """Each variant of each kernel runs beside its twin, on its examples and on its first call that does any work.

        A difference raises KtliteError. Of a `long` prompt only some rows of the dense products are compared, since its
        twins would not fit the memory.
        """
        self._progress = _Progress(long)
        try:
            yield
        finally:
            self._progress = None

    def count_layers(self, model: Model) -> None:
        """Keep count of the model's layers, for `--debug-numerics` to name."""
        if self._debug:
            model.forward = partial(self._counted, model.forward)  # type: ignore[method-assign]

    def _counted(
        self, forward: Callable[[Batch], Generator[None, None, Tensor]], batch: Batch
    ) -> Generator[None, None, Tensor]:
        layers = forward(batch)
        self._layer = 0
        while True:
            try:
                next(layers)
            except StopIteration as end:
                return end.value
            following = None if self._layer is None else self._layer + 1
            yield  # another pass may run here
            self._layer = following

    def _call(self, name: str, *arguments: Any, **options: Any) -> Any:
        function = getattr(self._chosen, name)
        if self._progress is None and self._layer is None:
            return function(*arguments, **options)

        declared = self._declared[name]
        arguments = declared.positional(arguments, options)
        pairs: list[comparison.Pair] = []
        if self._progress is None or function is declared.twin:
            result = function(*arguments)
        elif self.is_dry:
            self._run_examples(name, arguments, self._progress)
            result = function(*arguments)
        else:
            result, pairs = self._compare(name, arguments, self._progress)
        if self._layer is not None:
            # Pages, rings and pairs also hold rows that are not this pass's.
            output = declared.argument(declared.adds_to, arguments) if declared.adds_to else result
            self._log_if_not_finite(name, output)
        self._require_close(name, pairs)
        return result

    def _compare(self, name: str, arguments: Arguments, progress: _Progress) -> tuple[Any, list[comparison.Pair]]:
        """The call's result, and its pairs if it is one to compare."""
        function = getattr(self._chosen, name)
        declared = self._declared[name]
        variant = name, comparison.variant_of(arguments)
        if not progress.long and variant not in progress.on_examples:
            for pair in comparison.compare_examples(declared, function, arguments):
                self._require_close(name, [pair])
                progress.on_examples.add(variant)  # only now, since a call may give no example

        is_wanted = declared.check.takes_own_call(arguments) and (declared.check.by_rows or not progress.long)
        if not is_wanted or variant in progress.on_a_call:
            return function(*arguments), []
        if progress.long:
            result, pairs = comparison.compare_some_rows(declared, function, arguments)
        else:
            result, pairs = comparison.compare(declared, function, arguments, CHECKED_PAGES)
        if pairs:  # a call that writes nothing, such as one whose experts all miss, proves nothing
            progress.on_a_call.add(variant)
        return result, pairs

    def _run_examples(self, name: str, arguments: Arguments, progress: _Progress) -> None:
        """Those that `_compare` would take."""
        examples = self._declared[name].check.examples
        variant = name, comparison.variant_of(arguments)
        if examples is None or progress.long or variant in progress.on_examples:
            return
        devices = (each.device for each in comparison.tensors_in(arguments) if each.is_cuda)
        for example in examples(RandomInputs(next(devices, torch.device("cpu"))), *arguments):
            getattr(self._chosen, name)(*example)
            progress.on_examples.add(variant)

    def _require_close(self, name: str, pairs: Iterable[comparison.Pair]) -> None:
        for got, want in pairs:
            require_close(f"The kernel {name}", got, want, self._declared[name].check)

    def _log_if_not_finite(self, name: str, output: Any) -> None:
        if not all(each.isfinite().all() for each in comparison.tensors_in(output) if each.is_floating_point()):
            log.error("NaN or infinity first appears in layer %d, in the result of %s", self._layer, name)
            self._layer = None


def require_close(what: str, got: Tensor, want: Tensor, check: Check | None = None) -> None:
    """By the measure and tolerance of `check`, or by the default ones."""
    check = check or Check()
    if not want.isfinite().all() and not got.isfinite().all():
        raise KtliteError(NOT_FINITE)  # the weights overflow, which is no fault of the kernel's
    difference = check.difference(got, want)
    if not difference <= check.tolerance:
        raise KtliteError(
            f"{what} fails its check on this machine: it is {difference:.1%} from its plain twin. Serving would give "
            "wrong answers. Please report this with the output of `ktlite doctor`; another version of Triton may help."
        )
