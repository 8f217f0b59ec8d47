from pathlib import Path

import pytest

from ktlite.checkpoint.files import Stamp
from ktlite.checkpoint.stored import Stored
from ktlite.errors import ConfigError
from ktlite.family.tables import Table
from ktlite.plan import GB
from ktlite.plan.tables import plan_tables


def table(layer):
    """As V4.1's: a file of its own, which holds little else."""
    sizes = {f"codes{layer}": 92 * GB, f"scales{layer}": 3 * GB}
    stamp = Stamp(96 * GB, 0, 0)
    return Table(layer, 24, {name: Stored(Path(str(layer)), "U8", (), 0, size, stamp) for name, size in sizes.items()})


@pytest.mark.parametrize(
    ("setting", "ram", "in_ram", "unread"),
    [
        ("auto", 300, [], ["1", "14"]),
        ("auto", 384, ["scales1", "scales14"], ["1", "14"]),
        ("auto", 512, ["scales1", "scales14", "codes1"], ["14"]),
        ("auto", 768, ["scales1", "scales14", "codes1", "codes14"], []),
        ("ram", 512, ["scales1", "scales14", "codes1", "codes14"], []),
        ("disk", 768, [], ["1", "14"]),
    ],
)
def test_only_spare_ram_is_taken(setting, ram, in_ram, unread):
    plan = plan_tables([table(1), table(14)], setting, used=285 * GB, budget=ram * GB)
    assert list(plan.in_ram) == in_ram
    assert plan.ram_bytes + plan.disk_bytes == 190 * GB
    assert plan.unread_files == set(map(Path, unread))


def test_ram_that_is_asked_for_must_be_there():
    with pytest.raises(ConfigError, match=r"take 190.0 GB, and RAM has 87.5 GB left"):
        plan_tables([table(1), table(14)], "ram", used=285 * GB, budget=384 * GB)
