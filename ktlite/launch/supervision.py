"""Fails the open requests when the scheduler dies or hangs."""

import asyncio

from ktlite.frontend.engine_client import EngineClient
from ktlite.launch.scheduler import SchedulerProcess, SchedulerThread
from ktlite.launch.watchdog import TICK_S

SHUTDOWN_S = 60  # how long to wait for a scheduler that was told to end: it may have a cache to write out

_STEPPING_S = 2  # an engine whose loop turns is heard more often than this


async def until_scheduler_ends(scheduler: SchedulerProcess | SchedulerThread, client: EngineClient) -> None:
    """Returns when the scheduler is gone, or was stuck and has been ended. Every open request then has its error."""
    while not (fault := scheduler.fault(_is_stepping(client))):
        await asyncio.sleep(TICK_S)
    await asyncio.sleep(0.1)  # its last message may say more
    client.fail(f"The scheduler {fault}.")


def _is_stepping(client: EngineClient) -> bool | None:
    """None while the model is loading."""
    if not client.model().max_model_len:
        return None
    return client.silence < _STEPPING_S
