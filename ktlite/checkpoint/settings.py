"""A config as a family's typed view of it, with no key left unaccounted for.

A key that nothing reads may still change what the publisher's code computes. So each key, at any depth, must be

- a field of the family's struct;
- fixed, and have the one value that the family's code assumes;
- or harmless.

A struct adds to the lists below with the class variables `fixed` and `harmless`. Null counts as not set.
"""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ktlite.errors import CheckpointError

Settings = TypeVar("Settings", bound=msgspec.Struct)
Value = TypeVar("Value")

_FIXED: dict[str, object] = {
    "add_cross_attention": False,
    "attention_bias": False,
    "is_causal": True,
    "is_encoder_decoder": False,
    "mlp_bias": False,
    "pruned_heads": {},
}

_HARMLESS_PATTERNS = {
    "what the model is, and who wrote the files": """
        model_type architectures auto_map custom_pipelines _* name_or_path model_name base_model* *_version license
        transformers_weights transformers.js_config unsloth_* ktlite_*""",
    "which the tensors' own types decide": "dtype torch_dtype use_bfloat16",
    "for the tokenizer": "*_token_id *_token_ids tokenizer_class tokenizer_padding_side tokenizer_model_max_length",
    "for training": """
        initializer_range init_method *dropout *_pdrop *_loss_coef aux_loss_alpha seq_aux router_jitter_noise
        gradient_checkpointing loss_type num_labels id2label label2id problem_type finetuning_task""",
    "how another engine runs it, and what that returns": """
        use_cache *attn_implementation experts_implementation use_flash_attn pretraining_tp ep_size
        chunk_size_feed_forward output_attentions output_hidden_states output_router_logits output_scores return_dict*
        torchscript tf_legacy_loss is_decoder tie_encoder_decoder task_specific_params""",
    "sampling, which transformers 4 wrote here and no longer reads": """
        do_sample temperature top_k top_p typical_p max_length min_length early_stopping num_beams num_beam_groups
        num_return_sequences diversity_penalty length_penalty repetition_penalty *no_repeat_ngram_size
        remove_invalid_values""",
}
_HARMLESS = tuple(" ".join(_HARMLESS_PATTERNS.values()).split())


def read_settings(config: Mapping[str, Any], kind: type[Settings], origin: Path) -> Settings:
    refusal = f"{origin} does not describe a model that ktlite runs"
    try:
        settings = msgspec.convert(config, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{refusal}: {error}. Use the publisher's own.") from error
    unknown = []
    for place, key, value, owner in _unread(config, settings, ""):
        fixed = _FIXED | getattr(owner, "fixed", {})
        if key in fixed:
            if value != fixed[key]:
                raise CheckpointError(
                    f"{refusal}: {place}{key} is {_shown(value)}, and only {_shown(fixed[key])} is supported. "
                    "Use the publisher's own."
                )
        elif not any(fnmatchcase(key, pattern) for pattern in (*_HARMLESS, *getattr(owner, "harmless", ()))):
            unknown.append(place + key)
    if unknown:
        raise CheckpointError(
            f"{origin} sets {', '.join(map(_shown, unknown))}, which ktlite does not follow, so replies could be "
            "wrong. Use the publisher's own, or remove a key that has no bearing on what the model computes."
        )
    return settings


def agreed(spellings: Mapping[str, Value | None]) -> Value:
    """The value of a setting that has several keys. For `__post_init__`, whose ValueError refuses the config."""
    given = [(key, value) for key, value in spellings.items() if value is not None]
    if not given:
        raise ValueError(f"{' or '.join(spellings)} must be set")
    first_key, first = given[0]
    for key, value in given:
        if value != first:
            raise ValueError(f"{first_key} and {key} disagree")
    return first


def _unread(stored: Any, read: Any, place: str) -> Iterator[tuple[str, str, Any, Any]]:
    """Each key under `stored` that is set and is no field of `read`: its place, name, value and would-be owner."""
    if isinstance(stored, list):
        for index, (item, read_item) in enumerate(zip(stored, read, strict=False)):
            yield from _unread(item, read_item, f"{place}{index}.")
    elif isinstance(stored, dict):
        # An object that was taken as a plain dict has no fields, so it cannot hide a key.
        fields = msgspec.structs.fields(read) if isinstance(read, msgspec.Struct) else ()
        attributes = {field.encode_name: field.name for field in fields}
        for key, value in stored.items():
            if key in attributes:
                yield from _unread(value, getattr(read, attributes[key]), f"{place}{key}.")
            elif value is not None:
                yield place, key, value, read


def _shown(value: object) -> str:
    return msgspec.json.encode(value).decode()
