"""Finding out what this machine offers, and choosing its device."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cpu_experts.tiers import supported_tiers
from cpu_experts.topology import read_topology
from ktlite.config import Config
from ktlite.errors import ConfigError
from ktlite.plan.machine import CUDA_RUNTIME, GB, Gpu, Machine

log = logging.getLogger(__name__)

_NVIDIA = "0x10de"  # its PCI vendor id
_DISPLAY_CONTROLLER = "0x03"  # the PCI class of graphics and compute cards
_WSL_DRIVER = "usr/lib/wsl/lib/libcuda.so.1"  # WSL2 shows no NVIDIA device
_FIRST_WITH_FP8 = (8, 9)


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if has_nvidia_card():
            raise ConfigError(
                f"This machine has an NVIDIA card that torch cannot use. {_why_unusable()} "
                "To run without it, use --device cpu."
            )
        reason = "no CUDA device was found" if torch.version.cuda else "this build of torch has no CUDA"
        if name != "auto":
            raise ConfigError(f"--device {name} is impossible: {reason}. Use --device cpu.")
        log.warning("Running on the CPU, because %s. That suits small models; large ones will be very slow.", reason)
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise ConfigError(f"--device {name} is impossible: the last device is cuda:{torch.cuda.device_count() - 1}.")
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not (Path(sysconfig.get_paths()["include"]) / "Python.h").exists():
        raise ConfigError("Triton needs a C compiler and Python.h. On Debian or Ubuntu: apt install gcc python3-dev")
    return torch.device("cuda", index)


def has_nvidia_card(root: Path = Path("/")) -> bool:
    """Whether or not it has a driver. One that the user has hidden from CUDA does not count."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if (root / _WSL_DRIVER).exists():
        return True
    return any(
        vendor.read_text().startswith(_NVIDIA) and vendor.with_name("class").read_text().startswith(_DISPLAY_CONTROLLER)
        for vendor in root.glob("sys/bus/pci/devices/*/vendor")
    )


def read_machine(config: Config, device: torch.device) -> Machine:
    """What is free now, within `--ram` and `--gpu-memory`."""
    lacks_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8
    if config.kv_cache == "fp8" and lacks_fp8:
        raise ConfigError("--kv-cache fp8 needs a card with FP8, which came with sm_89 (Ada). Leave --kv-cache out.")
    topology = read_topology()
    if (allowed := _capped(topology.available_memory, config.ram)) < topology.available_memory:
        topology = replace(topology, available_memory=allowed, memory_limit=None)
    return Machine(topology, supported_tiers(), _read_gpu(device, config) if device.type == "cuda" else None)


@contextmanager
def confined_to(cpus: Sequence[int]) -> Iterator[None]:
    """Keep this thread on these cores, if there are any."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _why_unusable() -> str:
    if not torch.version.cuda:
        return "This build of torch has no CUDA: install one that has."
    return (
        f"Check with nvidia-smi that its driver supports CUDA {torch.version.cuda} (CUDA 13 needs 580 or later), that "
        "a container was given the card (`docker run --gpus all`), and that CUDA_VISIBLE_DEVICES names it."
    )


def _capped(size: int, gigabytes: float | None) -> int:
    return size if gigabytes is None else min(size, int(gigabytes * GB))


def _read_gpu(device: torch.device, config: Config) -> Gpu:
    try:
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"Cannot use {device}: {reason}. See with nvidia-smi what else uses the card.") from error
    card: Any = torch.cuda.get_device_properties(device)  # its stub lacks the PCI address
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    # The context is no longer among the free bytes, and is at least half of CUDA's own share.
    return Gpu(card.name, _capped(free + CUDA_RUNTIME // 2, config.gpu_memory), _node_of(address))


def _node_of(pci_address: str) -> int | None:
    try:
        node = int(Path(f"/sys/bus/pci/devices/{pci_address}/numa_node").read_text())
    except OSError:
        return None
    return node if node >= 0 else None
