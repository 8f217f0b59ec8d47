"""The look-ups of a model that has tables, as the runner sees them."""

from gpu_attention.kernels import Kernels
from ktlite.family.transfer import Uploader
from ktlite.tables.doorbell import DoorbellLookUp
from ktlite.tables.host import HostLookUp, WaitingLookUp
from ktlite.tables.reader import TableReader

DecodeLookUp = DoorbellLookUp | WaitingLookUp


class LookUps:
    def __init__(self, reader: TableReader, kernels: Kernels, uploader: Uploader, doorbell: bool) -> None:
        self._parts = reader, kernels, uploader
        self.decode: DecodeLookUp
        if doorbell:
            self.decode = DoorbellLookUp(reader, kernels, uploader.device)
        else:
            self.decode = WaitingLookUp(reader, kernels, uploader)

    def for_prefill(self, after: HostLookUp | None = None) -> HostLookUp:
        return HostLookUp(*self._parts, after)
