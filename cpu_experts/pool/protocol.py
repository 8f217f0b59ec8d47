"""What the scheduler and a pool say to each other, as typed msgpack.

There are two sockets. On `work` the pool answers each command, in order. On `heartbeat` another thread answers at
once, so a long computation does not look like a hang. Every start of a pool has sockets of its own, which is why an
answer from a pool that was replaced can never arrive.
"""

from typing import Any

import msgspec
from msgspec import Struct

from cpu_experts.formats import FORMATS
from cpu_experts.layout import ExpertLayout
from cpu_experts.tiers import Tier


class SizeClass(Struct, frozen=True):
    """A pool's slices of the experts that share a layout."""

    layout: ExpertLayout
    start: int  # in the store's memory
    count: int


class Setup(Struct, frozen=True, kw_only=True):
    """Given to a pool when it starts."""

    part: int  # its slice of every expert, and its row of the mailbox
    cpus: tuple[int, ...]
    tier: Tier
    store: int  # descriptor
    classes: tuple[SizeClass, ...]
    mailbox: int  # descriptor
    top_k: int
    capacity: int
    work_address: str
    heartbeat_address: str
    log_level: int


class MapStore(Struct, tag=True):
    """Fill the page tables, so that no token pays for a fault."""


class Compute(Struct, tag=True):
    tokens: int


class OpenBurst(Struct, tag=True):
    pass


class CloseBurst(Struct, tag=True):
    pass


class Stop(Struct, tag=True):
    pass


class Ping(Struct, tag=True):
    pass


class Done(Struct, tag=True):
    """The answer to every command and ping. A pool also sends one on each socket when it has started."""


class Failed(Struct, tag=True):
    """The pool cannot go on, and another would do no better."""

    reason: str


Command = MapStore | Compute | OpenBurst | CloseBurst | Stop


def encode(message: Any) -> bytes:
    """A weight format travels as its name."""
    return msgspec.msgpack.encode(message, enc_hook=lambda weight_format: weight_format.name)


decode_command = msgspec.msgpack.Decoder(Command).decode
decode_answer = msgspec.msgpack.Decoder(Done | Failed).decode
decode_setup = msgspec.msgpack.Decoder(Setup, dec_hook=lambda kind, name: FORMATS[name]).decode
