"""Finding a model's files and reading them. Nothing in a checkpoint is ever run."""

from pathlib import Path

from ktlite.checkpoint.checkpoint import Checkpoint
from ktlite.checkpoint.gguf.checkpoint import FindTranslation, GgufCheckpoint
from ktlite.checkpoint.gguf.splits import first_split
from ktlite.checkpoint.safetensors.checkpoint import SafetensorsCheckpoint
from ktlite.checkpoint.safetensors.folder import CONFIG, refuse_pickles
from ktlite.errors import CheckpointError, ConfigError

__all__ = ["Checkpoint", "open_checkpoint"]


def open_checkpoint(
    path: Path, find_translation: FindTranslation | None = None, draft: Path | None = None
) -> Checkpoint:
    """Chooses the implementation for what `locate` found. No weight is read.

    Only a family knows what the keys and names of a GGUF file mean, so `ktlite.models.open_model` passes that in.
    """
    if find_translation and (first := first_split(path)):
        return GgufCheckpoint(first, find_translation, draft and (first_split(draft) or draft))
    if draft:
        raise ConfigError(f"--draft is for GGUF models, and {path} is none. Leave it out.")
    if path.exists() and not path.is_dir():
        refuse_pickles(path.parent, [path.name])
        raise CheckpointError(
            f"{path} is a file. Name the folder that holds {CONFIG} and the safetensors files, or a GGUF file."
        )
    return SafetensorsCheckpoint(path)
