"""How numba compiles this package: without the GIL or an allocator, and cached on disk by CPU and source."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

logger = logging.getLogger(__name__)

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]
# Without numba's runtime, passing an array costs no atomic reference count.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def inner(function: Callable[..., Any]) -> Any:
    """For a function that only compiled code calls."""
    return njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def entry(function: Callable[..., Any]) -> Any:
    """For a function that Python calls. The cache is beside the source or, if that is read-only, in ~/.cache."""
    # numba names the cache after the function, and would miss a change in another file that the function uses.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    try:
        return njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        logger.warning(
            "no folder to cache %s in, so each start spends seconds compiling it; NUMBA_CACHE_DIR can name one",
            function.__name__,
        )
        return njit(**_OPTIONS)(function)
