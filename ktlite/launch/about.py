"""What `GET /about` tells: enough to repeat a benchmark, and nothing that its results should not publish."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import psutil
from msgspec import inspect

from ktlite.config import SERVE_ONLY, Config
from ktlite.frontend.engine_client import EngineClient
from ktlite.profile.format import decode
from ktlite.version import __version__

_LIBRARIES = ("torch", "triton", "numba")


async def describe_server(config: Config, client: EngineClient) -> dict[str, Any]:
    profile = decode(await client.profile(), "The server's profile")
    setup = profile.setup
    return {
        "software": "ktlite",
        "version": __version__,
        "settings": public_settings(config),
        "chosen": {
            "max_model_len": client.model().max_model_len,
            "gpu_experts": setup.gpu_experts,
            "ram_experts": setup.ram_experts,
            "speculate": setup.speculate,
            "cpu_tier": setup.tier,
            "pools": [{"node": pool.node, "threads": pool.threads} for pool in setup.pools],
        },
        "hardware": {
            "gpu": setup.gpu,
            "driver": driver_version() if setup.gpu else None,
            "pcie_gb_s": _gigabytes_a_second(profile.shape.expert_bytes, setup.upload_seconds),
            "cpu": cpu_name(),
            "cores": psutil.cpu_count(logical=False),
            "ram_gb": round(psutil.virtual_memory().total / 2**30, 1),
            "pools_gb_s": _gigabytes_a_second(profile.shape.expert_bytes, setup.pool_seconds),
        },
        "libraries": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
    }


def public_settings(config: Config) -> dict[str, Any]:
    """Of a setting that takes any text, such as a path, only whether it is set."""
    kind = inspect.type_info(Config)
    assert isinstance(kind, inspect.StructType)
    values = msgspec.to_builtins(config)
    return {
        field.name: bool(values[field.name]) if _takes_any_text(field.type) else values[field.name]
        for field in kind.fields
        if field.name not in (*SERVE_ONLY, "version", "model")
    }


def cpu_name() -> str:
    found = re.search(r"model name\s*: (.*)", _text("/proc/cpuinfo"))
    return found[1] if found else platform.machine()


def driver_version() -> str | None:
    """Of NVIDIA's, if it is loaded."""
    found = re.search(r" (\d{3,}\.[\d.]+) ", _text("/proc/driver/nvidia/version"))
    return found[1] if found else None


def _takes_any_text(kind: inspect.Type) -> bool:
    match kind:
        case inspect.Metadata():
            return _takes_any_text(kind.type)
        case inspect.UnionType():
            return any(map(_takes_any_text, kind.types))
        case inspect.CollectionType():
            return _takes_any_text(kind.item_type)
    return isinstance(kind, inspect.StrType) and kind.pattern is None


def _gigabytes_a_second(size: int, seconds: float | None) -> float | None:
    return round(size / seconds / 1e9, 1) if seconds else None


def _text(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
