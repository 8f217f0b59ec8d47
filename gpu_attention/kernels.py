"""Declaring a kernel, and the table of operations that a model calls."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import gpu_attention

Launcher = TypeVar("Launcher", bound=Callable[..., Any])


@dataclass(frozen=True)
class Check:
    """How the start-up check compares a kernel with its twin. Their results are always compared."""

    writes: str | None = None  # the argument that both write to, which is compared too
    paged: bool = False  # that argument is a whole cache, of which only the first pages are in use
    by_rows: bool = False  # each row of the result follows from that row of the first argument, so a sample will do


@dataclass(frozen=True)
class Kernel:
    launcher: Callable[..., Any]
    twin: Callable[..., Any]  # plain torch with the same signature, which also documents the operation
    check: Check | None  # None for a hand-off, which cannot run twice and is checked with the whole hybrid path
    adds_to: str | None  # the argument that gets its result, if it returns none


def kernel(twin: Callable[..., Any], check: Check | None, adds_to: str | None = None) -> Callable[[Launcher], Launcher]:
    """Declare the decorated function as an operation of `Kernels`, under its own name."""

    def declare(launcher: Launcher) -> Launcher:
        vars(launcher)["declaration"] = Kernel(launcher, twin, check, adds_to)
        return launcher

    return declare


def declared_kernels() -> dict[str, Kernel]:
    """All of this package's, by name."""
    found = pkgutil.walk_packages(gpu_attention.__path__, f"{gpu_attention.__name__}.")
    members = (member for module in found for member in vars(import_module(module.name)).values())
    declarations = (getattr(member, "declaration", None) for member in members)
    return {each.launcher.__name__: each for each in declarations if isinstance(each, Kernel)}


class Kernels(SimpleNamespace):
    """An attribute for each declared kernel. A model calls these, and so runs on either kind."""

    @classmethod
    def triton(cls) -> Self:
        return cls(**{name: each.launcher for name, each in declared_kernels().items()})

    @classmethod
    def twins(cls) -> Self:
        return cls(**{name: each.twin for name, each in declared_kernels().items()})

    def replacing(self, **operations: Callable[..., Any]) -> Self:
        if unknown := operations.keys() - vars(self).keys():
            raise ValueError(f"there is no kernel {min(unknown)} to replace")
        return type(self)(**vars(self) | operations)
