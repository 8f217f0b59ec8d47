"""A card's power, temperature, load and PCIe traffic, from NVML, which comes with NVIDIA's driver."""

import ctypes
from ctypes import byref, c_uint, c_ulonglong, c_void_p

from ktlite.errors import KtliteError

_LIBRARY = "libnvidia-ml.so.1"
_SENT, _RECEIVED = 0, 1  # by the card
_CHIP = 0  # of the temperature sensors


class Gpu:
    """`index` is the card's number in nvidia-smi."""

    def __init__(self, index: int) -> None:
        try:
            self._nvml = ctypes.CDLL(_LIBRARY)
        except OSError:
            raise KtliteError("NVIDIA's driver is not installed") from None
        self._card = c_void_p()
        if code := self._nvml.nvmlInit_v2() or self._nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(self._card)):
            self._nvml.nvmlErrorString.restype = ctypes.c_char_p
            raise KtliteError(f"the driver does not open GPU {index} ({self._nvml.nvmlErrorString(code).decode()})")
        name = ctypes.create_string_buffer(96)
        self._nvml.nvmlDeviceGetName(self._card, name, len(name))
        self.name = name.value.decode()

    def read(self) -> dict[str, float | None]:
        """Fields of a `Sample`; None where the card does not tell. The driver watches the link for 20 ms each way."""
        return {
            "gpu_power_w": self._ask("PowerUsage", 1e-3),
            "gpu_busy_percent": self._ask("UtilizationRates", 1),
            "gpu_memory_gb": self._ask("MemoryInfo", 2**-30, kind=c_ulonglong, place=2),
            "pcie_to_gpu_gb_s": self._ask("PcieThroughput", 1e-6, _RECEIVED),
            "pcie_from_gpu_gb_s": self._ask("PcieThroughput", 1e-6, _SENT),
            "gpu_temperature_c": self.temperature(),
        }

    def temperature(self) -> float | None:
        return self._ask("Temperature", 1, _CHIP)

    def joules(self) -> float | None:
        """Since the driver was loaded."""
        return self._ask("TotalEnergyConsumption", 1e-3, kind=c_ulonglong)

    def _ask(
        self, what: str, scale: float, *arguments: int, kind: type[c_uint | c_ulonglong] = c_uint, place: int = 0
    ) -> float | None:
        answer = (kind * 3)()  # no structure that is asked for has more fields
        failed = getattr(self._nvml, f"nvmlDeviceGet{what}")(self._card, *arguments, answer)
        return None if failed else answer[place] * scale
