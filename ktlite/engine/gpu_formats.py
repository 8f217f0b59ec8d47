"""Whether the GPU's kernels can multiply all of a checkpoint's weights. The CPU's can."""

import torch

from cpu_experts.formats import FORMATS
from gpu_attention.formats.format import has_kernels
from ktlite.checkpoint import Checkpoint
from ktlite.config import Config
from ktlite.errors import ConfigError


def why_not_on_gpu(checkpoint: Checkpoint) -> str:
    """Empty if nothing keeps the model off a GPU."""
    for name, stored in checkpoint.tensors.items():
        if stored.dtype in FORMATS and not has_kernels(stored.dtype):
            return (
                f"The GPU's kernels cannot yet multiply {checkpoint.name_in_file(name)}, which is stored as "
                f"{stored.dtype}. This model runs only with --device cpu."
            )
    return ""


def refuse_on_gpu(checkpoint: Checkpoint, config: Config) -> None:
    if config.device != "cpu" and (reason := why_not_on_gpu(checkpoint)) and torch.cuda.is_available():
        raise ConfigError(reason)
