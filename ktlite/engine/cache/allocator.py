"""Who has each of the device's slots."""

from ktlite.engine.cache.index import Page


class PageAllocator:
    """A page slot is free, held by sequences, or kept for the cache alone. Slot 0 is padding and never handed out."""

    def __init__(self, count: int) -> None:
        self.capacity = count - 1
        self.free = list(range(count - 1, 0, -1))
        self.references = [0] * count
        self.held = 0
        self.published: dict[int, Page] = {}  # the cached page whose bytes a slot has, be it as a duplicate
        self.spoilt: set[int] = set()  # still held, but never to be published again

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def hold(self, slot: int) -> None:
        if not self.references[slot]:
            self.held += 1
        self.references[slot] += 1

    def release(self, slot: int) -> bool:
        """Returns whether that was the last reference."""
        if not self.references[slot]:
            raise ValueError(f"page {slot} was released, but no sequence holds it")
        self.references[slot] -= 1
        if self.references[slot]:
            return False
        self.held -= 1
        self.spoilt.discard(slot)
        return True

    def uncache(self, slot: int) -> None:
        """The slot stays with the sequences that hold it, if there are any."""
        self.published.pop(slot, None)
        if not self.references[slot]:
            self.free.append(slot)


class SnapshotAllocator:
    """A snapshot slot is free, reserved for a sequence to write into, or kept for the cache."""

    def __init__(self, count: int) -> None:
        self.capacity = count
        self.free = list(reversed(range(count)))
        self.reserved: set[int] = set()

    def end_reservation(self, slot: int) -> None:
        if slot not in self.reserved:
            raise ValueError(f"snapshot slot {slot} is not reserved")
        self.reserved.remove(slot)
