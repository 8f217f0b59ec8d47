"""Model families. Each is one folder that owns its config, tensor names, forward pass, cache layout and chat format.

A family's `chat` module runs in the front end and its `model` module in the scheduler. They are imported on demand,
so that the front end never loads torch.
"""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

from ktlite.errors import CheckpointError

FOLDERS = {"deepseek_v4": "deepseek_v4", "granitemoe": "granite"}


def family_module(config: Mapping[str, Any], part: Literal["chat", "model"]) -> ModuleType:
    """One half of the family that runs the checkpoint with this `config.json`."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FOLDERS:
        raise CheckpointError(
            f"config.json has model_type {model_type!r}, which ktlite does not run. "
            f"Use a checkpoint of one of these types: {', '.join(FOLDERS)}."
        )
    return import_module(f"{__name__}.{FOLDERS[model_type]}.{part}")
