"""ktlite serves large mixture-of-experts models on one workstation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ktlite.version import __version__

if TYPE_CHECKING:
    from ktlite.errors import KtliteError
    from ktlite.llm.local import LLM
    from ktlite.llm.replies import Piece, Reply

__all__ = ["LLM", "KtliteError", "Piece", "Reply", "__version__"]

_HOMES = {"LLM": "llm.local", "KtliteError": "errors", "Piece": "llm.replies", "Reply": "llm.replies"}


def __getattr__(name: str) -> Any:
    """Every process imports this package, and few of them need these names."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
