"""Whose state a cache entry holds. Whatever could change the bytes computed for a prefix changes the identity."""

import hashlib
import os
from pathlib import Path

import msgspec

from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.files import Stamp, unchanged
from ktlite.family.contract import Numerics

_STATE_VERSION = 1  # of the bytes in pages and snapshots; a cache folder from another version is a miss
_SAMPLES = 16
_SAMPLE_BYTES = 4096


class Identity(msgspec.Struct, frozen=True):
    current: str
    # The first release knew files only by their names, sizes and modification times. This is the identity that it
    # gave this model, or None if it computed other state.
    former: str | None
    files_changed_ns: int  # when a weight file was last written, replaced or given another time


def identify(checkpoint: Checkpoint, numerics: Numerics, conversion: str) -> Identity:
    """`conversion` says how weights are changed while they load, and is empty if they are used as stored.

    It holds for every byte that `checkpoint.read` gives, since that refuses a file that has changed.
    """
    config = checkpoint.config
    stamps = checkpoint.weight_files
    files = [(file.name, checkpoint.checksums.get(file) or _fingerprint(file, stamp)) for file, stamp in stamps.items()]
    precision = f"Numerics(activations={numerics.activations}, rounded_cache={numerics.rounded_cache})"
    if numerics.fp8_cache:
        precision += " with an FP8 KV cache"
    current = f"{_STATE_VERSION} {_digest([config, files])} {precision} {conversion}"

    former = None
    lost_its_yarn = config.get("rope_parameters") and not config.get("rope_scaling")
    if not conversion and not lost_its_yarn:
        former_files = [(file.name, stamp.size, stamp.mtime_ns) for file, stamp in stamps.items()]
        former = f"{_STATE_VERSION} {_digest([config, former_files])} {precision}"
    return Identity(current, former, max(stamp.ctime_ns for stamp in stamps.values()))


def _fingerprint(file: Path, stamp: Stamp) -> str:
    """Tells a file from any other without reading it all.

    The inode tells apart files of the same clock tick, and the samples those of disk images, which repeat both.
    """
    with unchanged(file, stamp) as stream:
        offsets = (stamp.size * sample // _SAMPLES for sample in range(_SAMPLES))
        samples = [os.pread(stream.fileno(), _SAMPLE_BYTES, offset) for offset in offsets]
        return _digest([stamp, os.fstat(stream.fileno()).st_ino, samples])


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
