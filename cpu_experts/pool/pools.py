"""The scheduler's handle on the pools: it sends them work, checks on them, and replaces any that fail."""

import logging
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zmq

from cpu_experts.pool.connection import PING_EVERY_S, POLL_MS, Connection, PoolError
from cpu_experts.pool.mailbox import Mailbox
from cpu_experts.pool.protocol import CloseBurst, Command, Compute, MapStore, OpenBurst, Setup, SizeClass
from cpu_experts.store import ExpertStore
from cpu_experts.tiers import Tier, require_tier
from cpu_experts.topology import PoolSpec

__all__ = ["PoolError", "PoolSpec", "Pools"]

logger = logging.getLogger(__name__)

_ATTEMPTS = 3  # starts in a row that may fail
_SLOWEST_BYTES_PER_S = 20e6  # of weights; a pool with a heartbeat that computes more slowly than this is stuck


class Pools:
    """Pool p computes slice p of the store for the tokens in the mailbox. For one thread at a time.

    The mailbox names experts by their places in the store, and those of one batch must be of one size class.

    Any method that waits replaces a pool that has died or frozen, and the new one finishes its work, a doorbell that
    was left ringing included. `PoolError` means that this did not help.
    """

    def __init__(
        self,
        store: ExpertStore,
        mailbox: Mailbox,
        specs: Sequence[PoolSpec],
        tier: Tier,
        folder: Path,
        in_process: bool = False,
    ) -> None:
        """Starts the pools and returns, so that they can compile while the store is filled."""
        require_tier(tier)
        layout = store.layouts[0]
        if not len(specs) == len(layout.widths) == mailbox.pools or mailbox.hidden != layout.hidden:
            raise ValueError(
                f"{len(specs)} pools, {layout} and a mailbox for {mailbox.pools} pools "
                f"and {mailbox.hidden} values a token do not fit together"
            )
        if not all(spec.cpus for spec in specs):
            raise ValueError("each pool needs at least one core")
        self._store = store
        self._mailbox = mailbox
        self._specs = specs
        self._tier = tier
        self._folder = folder
        self._context = zmq.Context()
        # A pool dies with the thread that started it, so that thread has to last as long as this object.
        self._spawner = None if in_process else ThreadPoolExecutor(1, "pool-parent")
        self._ready = False
        self._bursting = False
        self._submitted: int | None = None  # the tokens of a batch that has not been waited for
        self._next_check = 0.0
        self._pools: list[Connection] = []
        try:
            for part in range(len(specs)):
                self._pools.append(self._start(part))
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(pool.pid for pool in self._pools)

    @property
    def threads(self) -> int:
        return sum(len(spec.cpus) for spec in self._specs)

    def wait_ready(self) -> None:
        """Call it once the store is filled, because the pools now map its pages."""
        if self._context.closed:
            raise PoolError("the pools are closed")
        if not self._ready:
            self._settle()
            self._ready = True
            self._tell_all(MapStore())
            self.revive()

    def submit(self, tokens: int) -> None:
        """Have the mailbox's first tokens computed. The mailbox is the pools' until `wait` returns."""
        self.wait_ready()
        if not 0 <= tokens <= self._mailbox.capacity:
            raise ValueError(f"the mailbox holds up to {self._mailbox.capacity} tokens, not {tokens}")
        self._check_experts(self._mailbox.experts[:tokens])
        self._submitted = int(tokens)
        for pool in self._pools:
            self._send_batch(pool, self._submitted)

    def wait(self) -> None:
        self._settle()
        self._submitted = None

    def open_burst(self) -> None:
        """From its return, the pools spin and answer the mailbox's doorbell."""
        self.wait_ready()
        if not self._bursting:
            # A pool answers whatever differs from its `done`. So the old request is ignored, and no older ticket
            # is left there to be mistaken for the answer to a new one.
            self._mailbox.done[:, 0] = self._mailbox.request[0]
            self._bursting = True
            self._tell_all(OpenBurst())

    def close_burst(self) -> None:
        """From its return, no late answer to the doorbell can reach the mailbox."""
        if self._bursting:
            self._bursting = False
            self._tell_all(CloseBurst())

    def check(self) -> bool:
        """A step of the heartbeat, which waits for nothing while all is well. Whether it replaced a pool."""
        if time.monotonic() < self._next_check:
            return False
        self._next_check = time.monotonic() + POLL_MS / 1000
        return self._replace_faulty(PING_EVERY_S)

    def revive(self) -> bool:
        """Wait until each pool has shown that it is alive, or has been replaced. Whether any was."""
        self.wait_ready()
        asked = time.monotonic()
        replaced = False
        while any(pool.alive_at < asked for pool in self._pools):
            if self._replace_faulty(ping_every_s=0, patience_ms=POLL_MS):
                replaced = True
        return replaced

    def close(self) -> None:
        self._bursting = False
        while self._pools:
            self._pools.pop().close()
        if self._spawner:
            self._spawner.shutdown()
        self._context.destroy()

    def _check_experts(self, experts: np.ndarray) -> None:
        chosen = experts[experts != -1]
        if not chosen.size:
            return
        lowest, highest = int(chosen.min()), int(chosen.max())
        if lowest < 0 or highest >= self._store.count:
            raise ValueError(f"experts must be -1 or below {self._store.count}, not {lowest} to {highest}")
        if not any(lowest in places and highest in places for places in self._store.places):
            raise ValueError(f"a batch's experts must be of one size class, but {lowest} and {highest} are not")

    def _start(self, part: int) -> Connection:
        store = self._store
        classes = tuple(
            SizeClass(layout, store.start(size_class, part), len(store.places[size_class]))
            for size_class, layout in enumerate(store.layouts)
        )
        address = f"ipc://{self._folder}/pool{part}-{secrets.token_hex(3)}"
        setup = Setup(
            part=part,
            cpus=tuple(self._specs[part].cpus),
            tier=self._tier,
            store=store.descriptor,
            classes=classes,
            mailbox=self._mailbox.descriptor,
            top_k=self._mailbox.top_k,
            capacity=self._mailbox.capacity,
            work_address=f"{address}.work",
            heartbeat_address=f"{address}.beat",
            log_level=logger.getEffectiveLevel(),
        )
        return Connection(setup, self._context, self._spawner)

    def _send_batch(self, pool: Connection, tokens: int) -> None:
        largest_slice = max(max(layout.slice_bytes) for layout in self._store.layouts)
        weight_bytes = tokens * self._mailbox.top_k * largest_slice
        pool.send(Compute(tokens), within_s=60 + weight_bytes / _SLOWEST_BYTES_PER_S)

    def _tell_all(self, command: Command) -> None:
        for pool in self._pools:
            pool.send(command)
        self._settle()

    def _settle(self) -> None:
        while not all(pool.settled() for pool in self._pools):
            self._replace_faulty(PING_EVERY_S)

    def _replace_faulty(self, ping_every_s: float, patience_ms: int = 0) -> bool:
        faults = [
            (part, fault) for part, pool in enumerate(self._pools) if (fault := pool.fault(ping_every_s, patience_ms))
        ]
        for part, fault in faults:
            self._replace(part, fault)
        return bool(faults)

    def _replace(self, part: int, fault: str | None) -> None:
        if self._spawner is None:
            raise PoolError(f"pool {part} {fault}, and a thread cannot be replaced")
        for _ in range(_ATTEMPTS):
            logger.warning("pool %d (pid %d) %s; starting another", part, self._pools[part].pid, fault)
            self._pools[part].close()
            self._pools[part] = self._start(part)
            if not (fault := self._catch_up(self._pools[part])):
                return
        raise PoolError(f"pool {part} was restarted {_ATTEMPTS} times in a row, and again it {fault}")

    def _catch_up(self, pool: Connection) -> str | None:
        """Bring a new pool to where the others are. Returns its fault if it fails too."""
        if fault := _finish(pool):
            return fault
        if self._ready:
            pool.send(MapStore())
        if self._submitted is not None:
            self._send_batch(pool, self._submitted)
        if self._bursting:
            pool.send(OpenBurst())
        return _finish(pool)


def _finish(pool: Connection) -> str | None:
    while not pool.settled():
        if fault := pool.fault():
            return fault
    return pool.fault()
