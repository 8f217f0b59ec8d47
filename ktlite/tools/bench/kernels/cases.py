"""What is timed, and how a result is shown."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cpu_experts.activation import Activation
from cpu_experts.formats import MXFP4
from cpu_experts.layout import ExpertFormats
from ktlite.family.experts import ExpertShape

FLASH = ExpertShape(
    (ExpertFormats(MXFP4, MXFP4, MXFP4),) * 43,
    per_layer=256,
    top_k=6,
    hidden=4096,
    inter=2048,
    activation=Activation(10.0),
)
COLD_BYTES = 300_000_000  # well beyond any card's L2 cache
HEADINGS = f"{'':56}{'µs':>10}{'GB/s':>9}{'of limit':>10}{'TFLOP/s':>9}"


class Work(NamedTuple):
    calls: Sequence[Callable[[], object]]  # alike, but each on data of its own, as a model's layers are
    size: int  # the bytes that a call cannot avoid moving
    operations: int = 0


Cases = dict[str, Callable[[], Work]]  # each allocates only when its turn comes


def row(name: str, seconds: float, size: float, limit: float, operations: int = 0) -> str:
    """`limit` is in bytes a second."""
    arithmetic = f"{operations / seconds / 1e12:9.1f}" if operations else ""
    return f"  {name:54}{seconds * 1e6:10.1f}{size / seconds / 1e9:9.1f}{size / seconds / limit:10.0%}{arithmetic}"
