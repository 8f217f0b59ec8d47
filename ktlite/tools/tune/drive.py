"""How fast the drive that holds a model reads, in the way that experts are read from it."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ktlite.checkpoint.buffers import Buffers
from ktlite.checkpoint.stored import Stored, read_bytes, uncached_reads
from ktlite.experts.disk import READERS
from ktlite.models import open_model

_RUN_BYTES = 8 << 20


def drive_bandwidth(model: Path, seconds: float) -> float:
    """Bytes a second, for long runs from anywhere in its files."""
    files = open_model(model).weight_files
    started = time.monotonic()

    def read_until_the_end(seed: int) -> int:
        chooser = random.Random(seed)
        total = 0
        with uncached_reads(Buffers(huge_pages=True)):
            while not total or time.monotonic() < started + seconds:
                ((file, stamp),) = chooser.choices(list(files.items()), [each.size for each in files.values()])
                size = min(_RUN_BYTES, stamp.size)
                run = Stored(file, "U8", (size,), chooser.randint(0, stamp.size - size), size, stamp)
                total += read_bytes("its weights", run, None).size
        return total

    with ThreadPoolExecutor(READERS) as threads:
        total = sum(threads.map(read_until_the_end, range(READERS)))
    return total / (time.monotonic() - started)
