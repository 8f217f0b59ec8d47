"""Model families. Each is one folder that owns its config, tensor names, forward pass, cache layout and chat format.

A family's `chat` module runs in the front end and its `model` module in the scheduler. They are imported on demand,
so that the front end never loads torch. Its `config` module has `Config`, a struct that accounts for every key,
and its `gguf` module has `Translation`, which reads GGUF files as the publisher's release.
"""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from ktlite.checkpoint import Checkpoint, open_checkpoint
from ktlite.checkpoint.checkpoint import RELEASE_KEY
from ktlite.checkpoint.gguf.translation import GgufTranslation
from ktlite.errors import CheckpointError

FOLDERS = {  # by the config's model_type
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v41",
    "granitemoe": "granite",
    "minimax_m2": "minimax_m2",
    "minimax_m3_vl": "minimax_m3",
    "qwen3_5_moe": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5",
}
GGUF_FOLDERS = {  # by general.architecture
    "deepseek4": "deepseek_v4",
    "granitemoe": "granite",
    "minimax-m2": "minimax_m2",
    "minimax-m3": "minimax_m3",
    "qwen35moe": "qwen3_5",
}


def open_model(path: Path, release: str = "auto", draft: str | None = None) -> Checkpoint:
    """The checkpoint that `locate` found. `release` and `draft` are the settings of those names."""
    checkpoint = open_checkpoint(path, _find_translation, Path(draft).expanduser() if draft else None)
    if release != "auto":
        checkpoint.config[RELEASE_KEY] = release
    return checkpoint


def family_of(config: Mapping[str, Any], source: object = "The model's config") -> str:
    """The folder of the family that runs a checkpoint with this config, which was read from `source`."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FOLDERS:
        raise CheckpointError(
            f"{source} has model_type {model_type!r}, an unsupported architecture. "
            f"Use a checkpoint of one of these types: {', '.join(FOLDERS)}."
        )
    return FOLDERS[model_type]


def family_module(config: Mapping[str, Any], part: Literal["chat", "config", "model"]) -> ModuleType:
    return import_module(f"{__name__}.{family_of(config)}.{part}")


def check_config(checkpoint: Checkpoint) -> None:
    """Refuses a key that the family does not follow, however its `model` module goes on to read the config."""
    checkpoint.settings(family_module(checkpoint.config, "config").Config)


def _find_translation(architecture: str, file: Path) -> type[GgufTranslation]:
    if architecture not in GGUF_FOLDERS:
        raise CheckpointError(
            f"{file} has general.architecture {architecture!r}, an unsupported architecture. "
            f"Use a GGUF file of one of these: {', '.join(GGUF_FOLDERS)}."
        )
    return import_module(f"{__name__}.{GGUF_FOLDERS[architecture]}.gguf").Translation
