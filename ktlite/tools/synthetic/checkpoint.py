"""From the command's choices to a checkpoint's files."""

from pathlib import Path

from ktlite.errors import ConfigError
from ktlite.family.synthetic import Pattern
from ktlite.tools.synthetic.description import documents, families, model_config
from ktlite.tools.synthetic.gguf_files import DS4_EXPERT_TYPES, read_expert_types, write_gguf
from ktlite.tools.synthetic.safetensors_files import write_safetensors
from ktlite.tools.synthetic.weights import Weights


def write_checkpoint(
    folder: Path,
    width: str = "tiny",
    *,
    layers: int | None = None,
    experts: int | None = None,
    pattern: Pattern | None = None,
    trace: Path | None = None,
    draft: str | None = None,
    draft_accuracy: float = 0.8,
    guess_accuracy: float | None = None,
    sparse: bool = False,
    gguf: bool = False,
    expert_types: str | None = None,
    seed: int = 0,
) -> Path:
    """`layers` and `experts` default to the whole model's.

    The "official" pattern is the real model's first layers, and is the default at full depth.
    The "repeating" one has the kinds of layer that make up most of the real model.
    `draft_accuracy` is the chance that a draft is right, if those before it are.
    `guess_accuracy` is the share of a layer's experts that its router names on the input of the layer before.
    With `sparse`, the routed experts' codes are zeros that take no disk. Their scales are written as usual.
    `expert_types` are GGUF's: one for all matrices, or that of gate and up and, after a comma, that of down.
    """
    config = model_config(width, layers, experts, pattern, draft)
    if not 0 <= draft_accuracy <= 1:
        raise ConfigError(f"The drafts' accuracy is a share from 0 to 1, not {draft_accuracy}.")
    if gguf and (draft or sparse):
        raise ConfigError("A GGUF model has no draft head and no holes. Leave --draft and --sparse out.")
    if expert_types and not gguf:
        raise ConfigError("--expert-types are GGUF's. Add --gguf.")
    family = families()[config["model_type"]]
    sizes = family.sizes(config)
    parts = family.parts(config, draft)
    contents = family.gguf(config, parts, read_expert_types(expert_types or DS4_EXPERT_TYPES)) if gguf else None
    weights = Weights(sizes, trace, draft_accuracy, guess_accuracy, seed)
    try:
        if contents:
            write_gguf(folder, contents, parts, family.controls, sizes.vocabulary, weights)
        else:
            write_safetensors(folder, documents(family, config), parts, weights, sparse)
    except OSError as error:
        raise ConfigError(f"Cannot write a checkpoint to {folder}: {error}.") from None
    return folder
