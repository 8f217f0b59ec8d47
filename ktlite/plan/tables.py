"""Which look-up tables are copied to RAM. The others are read from the checkpoint's files, row by row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ktlite.checkpoint.stored import Stored
from ktlite.errors import ConfigError
from ktlite.family.tables import Table
from ktlite.plan.machine import GB

# Of the RAM, by the setting. Unasked, the tables take only what is ample, since they do well enough without it.
_FREE_SHARES = {"ram": 0.03, "auto": 0.15, "disk": 1}


@dataclass(frozen=True)
class TablePlan:
    in_ram: dict[str, Stored] = field(default_factory=dict)
    on_disk: dict[str, Stored] = field(default_factory=dict)

    @property
    def ram_bytes(self) -> int:
        return sum(stored.size for stored in self.in_ram.values())

    @property
    def disk_bytes(self) -> int:
        return sum(stored.size for stored in self.on_disk.values())

    @property
    def unread_files(self) -> set[Path]:
        """Those of which a start needs less than half."""
        sizes = {stored.file: stored.stamp.size for stored in self.on_disk.values()}
        left = {file: sum(each.size for each in self.on_disk.values() if each.file == file) for file in sizes}
        return {file for file, size in sizes.items() if 2 * left[file] > size}


def plan_tables(tables: Sequence[Table], setting: str, used: int, budget: int) -> TablePlan:
    """`used` is what all else takes of the RAM's `budget`.

    The smallest tensors go first, since each saves as many reads: the scales alone save half of them.
    """
    tensors = {name: stored for table in tables for name, stored in table.tensors.items()}
    room = max(budget * (1 - _FREE_SHARES[setting]) - used, 0)
    plan = TablePlan()
    for name, stored in sorted(tensors.items(), key=lambda item: item[1].size):
        fits = plan.ram_bytes + stored.size <= room
        (plan.in_ram if fits else plan.on_disk)[name] = stored
    if setting == "ram" and plan.on_disk:
        raise ConfigError(
            f"The look-up tables take {(plan.ram_bytes + plan.disk_bytes) / GB:.1f} GB, and RAM has {room / GB:.1f} GB "
            "left for them. Use --lookup-tables auto."
        )
    return plan
