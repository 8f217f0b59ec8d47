"""Declaring a kernel, and the table of operations that a model calls."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Self, TypeVar

from torch import Tensor
from triton import JITFunction

import gpu_attention
from gpu_attention.checks.differences import relative_difference

Launcher = TypeVar("Launcher", bound=Callable[..., Any])
Arguments = tuple[Any, ...]

ROUNDING = 0.015  # the tolerance of a kernel that rounds only to 16-bit floats, which makes up to 0.006


@dataclass(frozen=True)
class Check:
    """How the start-up check compares a kernel with its twin. Their results are always compared.

    It takes a model's own call, which is made early in a short sequence. Whatever such a call does not reach belongs in
    `examples`: given a `RandomInputs` and that call's arguments, it yields others of the same types, with their own
    memory for whatever is written.
    """

    writes: str | tuple[str, ...] = ()  # the arguments that both write to, which are compared too
    paged: bool = False  # what they write to is a whole cache, of which only the first pages are in use
    by_rows: bool = False  # each row of the result follows from that row of the first argument, so a sample will do
    examples: Callable[..., Iterator[Arguments]] | None = None
    # The model's own call cannot run twice, or rounding may decide its result. A function tells from the arguments.
    only_examples: bool | Callable[..., bool] = False
    unpack: Callable[..., Tensor] | None = None  # from stored rows and the call's arguments, the values to compare
    difference: Callable[[Tensor, Tensor], float] = relative_difference
    tolerance: float = 0.05  # enough for a kernel that rounds its inputs to int8

    def takes_own_call(self, arguments: Arguments) -> bool:
        return not (self.only_examples(*arguments) if callable(self.only_examples) else self.only_examples)


@dataclass(frozen=True)
class Kernel:
    launcher: Callable[..., Any]
    twin: Callable[..., Any]  # plain torch with the same signature, which also documents the operation
    check: Check
    adds_to: str | None  # the argument that gets its result, if it returns none

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.twin)

    def positional(self, arguments: Arguments, options: dict[str, Any]) -> Arguments:
        """A call's arguments in order, with the defaults."""
        bound = self._signature.bind(*arguments, **options)
        bound.apply_defaults()
        return bound.args

    def argument(self, name: str, arguments: Arguments) -> Any:
        return self._signature.bind(*arguments).arguments[name]


def kernel(twin: Callable[..., Any], check: Check, adds_to: str | None = None) -> Callable[[Launcher], Launcher]:
    """Declare the decorated function as an operation of `Kernels`, under its own name."""

    def declare(launcher: Launcher) -> Launcher:
        vars(launcher)["declaration"] = Kernel(launcher, twin, check, adds_to)
        return launcher

    return declare


def declared_kernels() -> dict[str, Kernel]:
    """All of this package's, by name."""
    declarations = (getattr(member, "declaration", None) for member in _members())
    return {each.launcher.__name__: each for each in declarations if isinstance(each, Kernel)}


def _members() -> Iterator[Any]:
    """Of every module of this package, always in the same order."""
    for module in pkgutil.walk_packages(gpu_attention.__path__, f"{gpu_attention.__name__}."):
        yield from vars(import_module(module.name)).values()


def _settle_cache_keys() -> None:
    """Triton keeps a function's first cache key, which depends on whether its callees already have theirs.

    In one fixed order they come out alike in every process, so that each finds what another compiled.
    """
    for member in _members():
        if isinstance(member, JITFunction):
            _ = member.cache_key


class Kernels(SimpleNamespace):
    """An attribute for each declared kernel. A model calls these, and so runs on either kind."""

    @classmethod
    def triton(cls) -> Self:
        _settle_cache_keys()
        return cls(**{name: each.launcher for name, each in declared_kernels().items()})

    @classmethod
    def twins(cls) -> Self:
        return cls(**{name: each.twin for name, each in declared_kernels().items()})

    def replacing(self, **operations: Callable[..., Any]) -> Self:
        if unknown := operations.keys() - vars(self).keys():
            raise ValueError(f"there is no kernel {min(unknown)} to replace")
        return type(self)(**vars(self) | operations)
