"""Small tables in files of their own."""

import os

import numpy as np

from ktlite.checkpoint.files import Stamp
from ktlite.checkpoint.stored import Stored
from ktlite.family.tables import Table

ROWS, WIDTH, PER_TOKEN = 3000, 96, 6


class TableFile:
    """Like the real ones, it begins off any boundary. `skipped` rows of zeros come first, and take no disk."""

    def __init__(self, path, layer=1, skipped=0):
        rng = np.random.default_rng(layer)
        self.path = path
        self.layer = layer
        self.skipped = skipped
        self.planes = {
            "codes": rng.integers(1, 0x7F, (ROWS, WIDTH), np.uint8),
            "scales": rng.integers(120, 130, (ROWS, WIDTH // 32), np.uint8),
        }
        self.offsets = {"codes": 664, "scales": 664 + (skipped + ROWS) * WIDTH}
        path.touch()
        for name, plane in self.planes.items():
            self.overwrite(name, 0, plane)

    def overwrite(self, name, row, data):
        with self.path.open("r+b") as file:
            start = self.offsets[name] + (self.skipped + row) * self.planes[name].shape[1]
            os.pwrite(file.fileno(), bytes(data), start)

    def table(self):
        with self.path.open("rb") as stream:
            stamp = Stamp.of(stream)
        tensors = {}
        for name, plane in self.planes.items():
            shape = (self.skipped + ROWS, plane.shape[1])
            stored = Stored(self.path, "U8", shape, self.offsets[name], shape[0] * shape[1], stamp)
            tensors[f"{name}{self.layer}"] = stored
        return Table(self.layer, PER_TOKEN, tensors)

    def records(self, rows):
        return np.concatenate([plane[rows] for plane in self.planes.values()], -1)
