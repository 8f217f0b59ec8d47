"""Model families. Each is one folder that owns its config, tensor names, forward pass, cache layout and chat format.

A family's `chat` module runs in the front end and its `model` module in the scheduler. They are imported on demand,
so that the front end never loads torch. Its `config` module has `Config`, a struct that accounts for every key.
"""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

from ktlite.checkpoint import Checkpoint
from ktlite.errors import CheckpointError

FOLDERS = {"deepseek_v4": "deepseek_v4", "granitemoe": "granite"}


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
