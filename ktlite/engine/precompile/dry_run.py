"""Finding the variants that a start will need, before any weight is read.

A whole runner is built on blank weights, while the device's memory is still free. It warms up and runs the start-up
check without launching a kernel, and is dropped. So it meets the true shapes and alignments, and leaves no trace.
"""

import copy
import gc
import logging
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cpu_experts.pool.pools import Pools
from ktlite.engine.expert_tiers import ExpertTiers
from ktlite.engine.precompile.compilers import Compilers
from ktlite.engine.precompile.variants import Variant, noting_launches
from ktlite.experts.host import HostExperts
from ktlite.experts.placement import Placement
from ktlite.experts.slots import Slots
from ktlite.waiting import waiting

log = logging.getLogger(__name__)

# About a decode step's. If so many are cached and none is missing, this model has been started before.
_ENOUGH_CACHED = 20
_ALLOCATIONS = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}


class _StartedBeforeError(Exception):
    """Ends a dry run that would only cost time."""


class _ZeroedAllocations(TorchFunctionMode):
    """A skipped kernel leaves its result unwritten. Zeros are safe as indexes, and route to a resident expert."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        return result.zero_() if function in _ALLOCATIONS else result


class _IdlePools:
    """Takes every order, and does nothing."""

    def __getattr__(self, order: str) -> Callable[..., None]:
        return lambda *arguments: None


def compile_ahead(
    compilers: Compilers,
    run_dry: Callable[[ExpertTiers], None],
    host: HostExperts,
    placement: Placement,
    staging: int,
    device: torch.device,
) -> None:
    """Start the `compilers` on the variants that `run_dry` would launch and that Triton's cache lacks."""
    missing: list[Variant] = []
    cached = 0

    def note(variant: Variant) -> None:
        nonlocal cached
        if not variant.is_cached():
            missing.append(variant)
            return
        cached += 1
        if cached == _ENOUGH_CACHED and not missing:
            raise _StartedBeforeError

    try:
        with waiting("Finding the kernels to compile"), noting_launches(note), _ZeroedAllocations():
            run_dry(_blank_tiers(host, placement, staging, device))
        if missing:
            compilers.start(missing)
    except _StartedBeforeError:
        pass
    except Exception as error:
        # Only its text, since its traceback holds the device's memory.
        log.warning("Kernels will be compiled one by one, which is slower: %s", repr(error))

    gc.collect()
    if device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # one may lie in a large block of the allocator's, and keep all of it
        torch.cuda.empty_cache()


def _blank_tiers(host: HostExperts, placement: Placement, staging: int, device: torch.device) -> ExpertTiers:
    """As they will be if all pinning succeeds. They reach neither the pools nor the store, which is still empty."""
    blank = copy.copy(host)
    blank.pools = cast(Pools, _IdlePools())
    blank.upload = lambda expert, slot: None  # type: ignore[method-assign]
    blank.mailbox_pinned = blank.store_pinned = blank.fetchable = True
    slots = Slots(blank, copy.deepcopy(placement), staging, device, None)
    return ExpertTiers(blank, slots, None, lambda: None)
