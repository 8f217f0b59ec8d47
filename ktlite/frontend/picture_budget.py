"""Bounds the pictures that the scheduler holds. Each choice of each request sends it a copy of its own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

BUDGET_BYTES = 2 << 30  # about 400 screenshots


class PictureBudget:
    """Requests wait for room in the order in which they came. One that exceeds the budget runs by itself."""

    def __init__(self, max_bytes: int = BUDGET_BYTES) -> None:
        self._max_bytes = max_bytes
        self._held = 0
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        if size:  # text never waits
            async with self._first_in_line:
                while self._held and self._held + size > self._max_bytes:
                    self._freed.clear()
                    await self._freed.wait()
        self._held += size
        try:
            yield
        finally:
            self._held -= size
            self._freed.set()
