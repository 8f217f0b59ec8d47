"""The config and the tokenizer of a synthetic checkpoint."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ktlite import models
from ktlite.errors import ConfigError
from ktlite.family.synthetic import Choices, Pattern, SyntheticFamily, identity_size

MARK = "ktlite_synthetic"  # a key of the config, which holds the version of this format
END_TOKEN = 1


def families() -> dict[str, SyntheticFamily]:
    """Those that have synthetic checkpoints, by the config's model_type."""
    modules = {model_type: f"{models.__name__}.{folder}.synthetic" for model_type, folder in models.FOLDERS.items()}
    return {model_type: import_module(name).Synthetic() for model_type, name in modules.items() if find_spec(name)}


def vocabularies() -> list[int]:
    """The sizes that a synthetic checkpoint's may have, the largest first."""
    sizes = {family.sizes(config).vocabulary for family in families().values() for config in family.widths.values()}
    return sorted(sizes, reverse=True)


def model_config(
    width: str, layers: int | None, experts: int | None, pattern: Pattern | None, draft: str | None = None
) -> dict[str, Any]:
    by_width = {name: family for family in families().values() for name in family.widths}
    if width not in by_width:
        raise ConfigError(f"There is no width {width!r}. Choose one of {', '.join(by_width)}.")
    family = by_width[width]
    full = family.sizes(family.widths[width])
    most_experts = full.hidden - identity_size(full.hidden)
    layers = full.layers if layers is None else layers
    experts = full.experts if experts is None else experts
    if not family.fewest_layers <= layers <= full.layers:
        raise ConfigError(f"A {width} checkpoint has {family.fewest_layers} to {full.layers} layers, not {layers}.")
    if not full.top_k <= experts <= most_experts:
        raise ConfigError(f"A {width} checkpoint has {full.top_k} to {most_experts} experts in a layer, not {experts}.")
    if draft and draft not in family.drafts:
        remedy = f"Choose {' or '.join(family.drafts)}." if family.drafts else "Leave --draft out."
        raise ConfigError(f"A {width} checkpoint has no draft head {draft!r}. {remedy}")
    pattern = pattern or ("official" if layers == full.layers else "repeating")
    return {MARK: 1} | family.config(Choices(width, layers, experts, pattern, draft))


def documents(family: SyntheticFamily, config: dict[str, Any]) -> dict[str, Any]:
    """The JSON files beside the weights. The tokenizer has a word, "w<id>", for each id but the control tokens'."""
    sizes = family.sizes(config)
    words = {family.controls.get(token, f"w{token}"): token for token in range(sizes.vocabulary)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "config.json": config,
        "generation_config.json": {"do_sample": False, "eos_token_id": END_TOKEN},
        **family.documents(config),
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": token, "content": spelling, "special": token <= END_TOKEN, **flags}
                for token, spelling in family.controls.items()
            ],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": f"w{max(family.controls) + 1}"},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": sizes.positions},
    }
