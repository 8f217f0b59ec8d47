"""What leaves the folder first.

The rules are those of `policy`, but read from the files' names and times alone, which outlive a restart and are the
same for every server that shares the folder.
"""

from collections import defaultdict
from typing import NamedTuple

from ktlite.engine.cache.entry_file import TAG_BYTES, Label
from ktlite.engine.cache.index import SnapshotKind
from ktlite.engine.cache.policy import LASTING_KINDS, SUPERSEDED_WORTH, spacing, supersedes
from ktlite.family.state import snapshot_cost

SECONDS_PER_PAGE = 30  # a conversation of 100K tokens outranks short ones for 6.5 hours


class StoredFile(NamedTuple):
    label: Label
    size: int
    used_at: float

    @property
    def position(self) -> bytes:
        return self.label.identity_tag + self.label.key[:TAG_BYTES]

    @property
    def parent_position(self) -> bytes:
        return self.label.identity_tag + self.label.parent_tag


def surplus(files: list[StoredFile], limit_bytes: int) -> list[StoredFile]:
    """The files to delete so that the others fit."""
    excess = sum(file.size for file in files) - limit_bytes
    if excess <= 0:
        return []
    leaves_first = sorted(files, key=lambda file: (-file.label.depth, not file.label.is_snapshot))
    victims = []
    for _, file in sorted(zip(_expiries(leaves_first), leaves_first, strict=True), key=lambda pair: pair[0]):
        victims.append(file)
        excess -= file.size
        if excess <= 0:
            break
    return victims


def _expiries(leaves_first: list[StoredFile]) -> list[float]:
    previous_depths = _previous_snapshot_depths(leaves_first)
    # For each position: the last expiry of all that depend on its page, and the kinds of the snapshots among them.
    last_expiry: dict[bytes, float] = defaultdict(float)
    kinds: dict[bytes, frozenset[SnapshotKind]] = defaultdict(frozenset)
    expiries = []
    for file in leaves_first:
        here = file.position
        kind = file.label.kind
        worth: float = file.label.depth
        superseded = kind is not None and any(supersedes(later, kind) for later in kinds[here])
        if superseded:
            worth = spacing(previous_depths.get(file.parent_position, 0), file.label.depth) * SUPERSEDED_WORTH
            worth /= snapshot_cost(file.size)
        expiry = file.used_at + worth * SECONDS_PER_PAGE
        last_expiry[here] = max(last_expiry[here], expiry)
        expiries.append(last_expiry[here] if kind in (None, *LASTING_KINDS) and not superseded else expiry)
        if kind is None:
            last_expiry[file.parent_position] = max(last_expiry[file.parent_position], last_expiry[here])
            kinds[file.parent_position] |= kinds[here]
        else:
            kinds[here] |= {kind}
    return expiries


def _previous_snapshot_depths(leaves_first: list[StoredFile]) -> dict[bytes, int]:
    """For each position, the depth of the last snapshot at or before it."""
    depths: dict[bytes, int] = {}
    for file in reversed(leaves_first):
        depths[file.position] = file.label.depth if file.label.is_snapshot else depths.get(file.parent_position, 0)
    return depths
