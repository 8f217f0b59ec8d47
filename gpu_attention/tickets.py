"""Inside a kernel: ringing for the host with a ticket in pinned memory, and waiting for it to answer with the same."""

import triton
import triton.language as tl


@triton.jit
def system_fence() -> None:
    tl.inline_asm_elementwise("fence.acq_rel.sys; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def load_acquire(flag: tl.tensor) -> tl.tensor:
    """Later loads see all that the host wrote before this flag. Unlike a full fence, it waits for no earlier store."""
    return tl.inline_asm_elementwise(
        "ld.acquire.sys.global.b32 $0, [$1];", "=r,l", [flag.to(tl.int64)], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def nanoseconds() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, is_pure=False, pack=1)
