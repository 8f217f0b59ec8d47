"""Running a kernel and its twin on the same inputs."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.kernels import Arguments, Kernel

_SAMPLE_STRIDE = 7


class Pair(NamedTuple):
    got: Tensor  # from the kernel
    want: Tensor  # from its twin


def compare(
    declared: Kernel, function: Callable[..., Any], arguments: Arguments, pages: int | None = None
) -> tuple[Any, list[Pair]]:
    """Run `function` in the kernel's place. Gives its result, and whatever it or the twin returned or wrote.

    Of a paged cache only the first `pages` are looked at.
    """
    check = declared.check
    names = (check.writes,) if isinstance(check.writes, str) else check.writes
    written = list(tensors_in(tuple(declared.argument(name, arguments) for name in names)))
    if check.paged:
        written = [each[:pages] for each in written]

    before = _copies(written)
    expected = declared.twin(*arguments)
    after_twin = _copies(written)
    for target, original in zip(written, before, strict=True):
        target.copy_(original)
    result = function(*arguments)

    pairs = [Pair(*both) for both in zip(tensors_in(result), tensors_in(expected), strict=True)]
    for got, want, original in zip(_copies(written), after_twin, before, strict=True):
        changed = _changed_rows(got, original) | _changed_rows(want, original)
        if changed.any():
            pairs.append(Pair(got[changed], want[changed]))
    if check.unpack:
        pairs = [Pair(check.unpack(got, *arguments), check.unpack(want, *arguments)) for got, want in pairs]
    return result, pairs


def compare_some_rows(declared: Kernel, function: Callable[..., Any], arguments: Arguments) -> tuple[Any, list[Pair]]:
    """For a check `by_rows`, on so many rows that the twin would not fit the memory."""
    expected = declared.twin(arguments[0][::_SAMPLE_STRIDE], *arguments[1:])
    result = function(*arguments)
    return result, [Pair(result[::_SAMPLE_STRIDE], expected)]


def compare_examples(declared: Kernel, function: Callable[..., Any], arguments: Arguments) -> Iterator[Pair]:
    """On the examples that the check makes after these arguments, which it leaves as they are."""
    if declared.check.examples is None:
        return
    devices = (each.device for each in tensors_in(arguments) if each.is_cuda)
    random = RandomInputs(next(devices, torch.device("cpu")))
    for example in declared.check.examples(random, *arguments):
        yield from compare(declared, function, example)[1]


def variant_of(arguments: Arguments) -> tuple[Any, ...]:
    """What may select a kernel's code: all shapes, types and settings.

    Of the plain tensors only the first counts with its length, since those of the others may follow the routing.
    """
    plain = [each for each in arguments if isinstance(each, Tensor)]
    described = ((each.dtype, each.shape[1:]) if isinstance(each, Tensor) else _describe(each) for each in arguments)
    return len(plain[0]) if plain else None, *described


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for member in _members(value):
        yield from tensors_in(member)


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    return tuple(map(_describe, _members(value))) or repr(value)


def _members(value: Any) -> tuple[Any, ...]:
    if is_dataclass(value):
        return tuple(getattr(value, field.name) for field in fields(value))
    return value if isinstance(value, tuple) else ()


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # a kernel may still be writing to host memory
    return [each.clone() for each in tensors]


def _changed_rows(now: Tensor, before: Tensor) -> Tensor:
    return ((now != before) & ~(now.isnan() & before.isnan())).any(-1)
