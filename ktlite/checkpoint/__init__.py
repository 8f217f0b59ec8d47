"""Finding a model's files and reading them. Nothing in a checkpoint is ever run."""

from pathlib import Path

from ktlite.checkpoint.checkpoint import Checkpoint
from ktlite.checkpoint.safetensors.checkpoint import SafetensorsCheckpoint
from ktlite.checkpoint.safetensors.folder import CONFIG, refuse_other_formats
from ktlite.errors import CheckpointError

__all__ = ["Checkpoint", "open_checkpoint"]


def open_checkpoint(path: Path) -> Checkpoint:
    """Chooses the implementation for what `locate` found. Only the config is read."""
    if path.exists() and not path.is_dir():
        refuse_other_formats(path.parent, [path.name])
        raise CheckpointError(f"{path} is a file. Name the folder that holds {CONFIG} and the safetensors files.")
    return SafetensorsCheckpoint(path)
