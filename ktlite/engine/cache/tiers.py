"""Moves entries' bytes between the device, RAM and the folder. It decides nothing."""

from pathlib import Path

import torch

from ktlite.engine.cache.entry_file import TAG_BYTES, Address, Label, digest_identity
from ktlite.engine.cache.folder import Folder
from ktlite.engine.cache.index import Entry, Page, Snapshot
from ktlite.engine.cache.ram import Ram


def address_of(entry: Entry) -> Address:
    return Address(entry.key, isinstance(entry, Snapshot))


class Tiers:
    """The device's uint8 tensors, [page_count, page_bytes] and [snapshot_count, snapshot_bytes], and what lies below.

    `identity` has to change with anything that changes the bytes computed for a prefix: the model, the precision.
    """

    def __init__(
        self,
        pages: torch.Tensor,
        snapshots: torch.Tensor,
        ram_bytes: int,
        folder: Path | None,
        folder_bytes: int,
        identity: str,
    ) -> None:
        self._pages = pages
        self._snapshots = snapshots
        self.ram = Ram(pages.shape[1], ram_bytes, pages.device)
        digest = digest_identity(identity, pages.shape[1], snapshots.shape[1])
        self.folder = None if folder is None else Folder(folder, folder_bytes, digest)

    def size_of(self, entry: Entry) -> int:
        return self._tensor_for(entry).shape[1]

    def copy_to_ram(self, entry: Entry) -> tuple[int, ...]:
        return self.ram.store(self._row_of(entry))

    def copy_from_ram(self, entry: Entry) -> None:
        self.ram.load(entry.cells, self._row_of(entry))

    def save(self, entry: Entry) -> None:
        """Queues the entry for the folder, unless it is there. This waits for the device's queued work."""
        if self.folder is None or not self.folder.writable or address_of(entry) in self.folder:
            return
        page = entry.page if isinstance(entry, Snapshot) else entry
        kind = entry.kind if isinstance(entry, Snapshot) else None
        parent_tag = page.parent.key[:TAG_BYTES] if isinstance(page, Page) and page.parent else bytes(TAG_BYTES)
        if entry.cells:
            payload = self.ram.read(entry.cells, self.size_of(entry))
        else:
            payload = self._row_of(entry).to("cpu", copy=True)
        label = Label(self.folder.identity_tag, entry.depth, parent_tag, entry.key, kind)
        self.folder.write(label, payload.numpy().data)

    def read_saved(self, address: Address) -> tuple[Label, memoryview] | None:
        size = (self._snapshots if address.is_snapshot else self._pages).shape[1]
        return None if self.folder is None else self.folder.read(address, size)

    @torch.inference_mode()
    def fill(self, entry: Entry, payload: memoryview) -> None:
        self._row_of(entry).copy_(torch.frombuffer(payload, dtype=torch.uint8))

    def _tensor_for(self, entry: Entry) -> torch.Tensor:
        return self._snapshots if isinstance(entry, Snapshot) else self._pages

    def _row_of(self, entry: Entry) -> torch.Tensor:
        if entry.slot is None:
            raise ValueError("the entry is not on the device")
        return self._tensor_for(entry)[entry.slot]
