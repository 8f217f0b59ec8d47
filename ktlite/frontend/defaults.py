"""How a checkpoint wants to be sampled."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ktlite.checkpoint import Checkpoint
from ktlite.errors import CheckpointError
from ktlite.family.chat.chat_format import Recommended
from ktlite.messages import Sampling
from ktlite.server import backend

logger = logging.getLogger(__name__)


class Defaults(Struct, frozen=True):
    """The fields of `generation_config.json` that ktlite follows."""

    eos_token_id: int | list[int] = []
    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: int = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0

    @classmethod
    def read(cls, checkpoint: Checkpoint, recommended: Recommended, controls: Mapping[str, int]) -> "Defaults":
        """The family's recommendations stand in for what the files lack. `controls` are the tokenizer's."""
        settings = {**recommended.sampling, **_own_settings(checkpoint)}
        defaults = cls._checked(settings, checkpoint.generation_origin)
        if known := {controls[spelling] for spelling in recommended.stop_tokens if spelling in controls}:
            # Exported files often have transformers' default id instead, which is a character of ordinary text.
            known.update(token for token in defaults.stop_tokens if token in controls.values())
            return msgspec.structs.replace(defaults, eos_token_id=sorted(known))
        if "eos_token_id" not in settings and (ends := _text_setting(checkpoint, "eos_token_id")) is not None:
            defaults = cls._checked(settings | {"eos_token_id": ends}, checkpoint.config_origin)
        size = _text_setting(checkpoint, "vocab_size")
        if isinstance(size, int) and (stray := [end for end in defaults.stop_tokens if not 0 <= end < size]):
            logger.warning("The eos_token_id %d is outside the vocabulary, so it will end no reply", stray[0])
        return defaults

    def without_thinking(self, checkpoint: Checkpoint, recommended: Recommended) -> "Defaults":
        own = _own_settings(checkpoint)
        changed = {name: value for name, value in recommended.without_thinking.items() if name not in own}
        return msgspec.structs.replace(self, **changed)

    @classmethod
    def _checked(cls, settings: Mapping[str, Any], source: Path) -> "Defaults":
        try:
            return msgspec.convert(settings, cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{source} has a bad setting ({error}). Correct it, or download it again.") from None

    @property
    def stop_tokens(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]

    def fill(self, asked: backend.Sampling) -> Sampling:
        defaults = Sampling(
            temperature=self.temperature if self.do_sample else 0.0,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
        )
        given = {name: value for name, value in msgspec.structs.asdict(asked).items() if value is not None}
        return msgspec.structs.replace(defaults, **given)


def _own_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.generation_config().items() if value is not None}


def _text_setting(checkpoint: Checkpoint, key: str) -> Any:
    """A model that also sees images may keep it under `text_config`."""
    value = checkpoint.config.get(key)
    text_config = checkpoint.config.get("text_config")
    return text_config.get(key) if value is None and isinstance(text_config, dict) else value
