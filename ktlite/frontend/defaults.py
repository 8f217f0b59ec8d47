"""How a checkpoint wants to be sampled."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ktlite.checkpoint import Checkpoint
from ktlite.errors import CheckpointError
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
    def read(cls, checkpoint: Checkpoint) -> "Defaults":
        config = checkpoint.config
        settings = {key: value for key, value in checkpoint.generation_config().items() if value is not None}
        defaults = cls._checked(settings, checkpoint.generation_origin)
        if "eos_token_id" not in settings and (ends := config.get("eos_token_id")) is not None:
            defaults = cls._checked(settings | {"eos_token_id": ends}, checkpoint.config_origin)
        size = config.get("vocab_size")
        if isinstance(size, int) and (stray := [end for end in defaults.stop_tokens if not 0 <= end < size]):
            logger.warning("The eos_token_id %d is outside the vocabulary, so it will end no reply", stray[0])
        return defaults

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
