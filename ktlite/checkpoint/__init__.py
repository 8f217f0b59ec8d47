"""Finding a model's files and reading them. Nothing in a checkpoint is ever run."""

from pathlib import Path

from ktlite.checkpoint.checkpoint import Checkpoint
from ktlite.checkpoint.safetensors import SafetensorsCheckpoint

__all__ = ["Checkpoint", "open_checkpoint"]


def open_checkpoint(path: Path) -> Checkpoint:
    """`path` is what `locate` found. Only the config is read."""
    return SafetensorsCheckpoint(path)
