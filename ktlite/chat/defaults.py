"""How a checkpoint wants to be sampled."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ktlite.errors import CheckpointError
from ktlite.messages import Sampling
from ktlite.text.json_text import read_settings
from server import backend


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
    def read(cls, folder: Path, config: Mapping[str, Any]) -> "Defaults":
        path = folder / "generation_config.json"
        layers = [{"eos_token_id": config.get("eos_token_id")}, read_settings(path)]
        settings = {key: value for layer in layers for key, value in layer.items() if value is not None}
        try:
            return msgspec.convert(settings, cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{path} has a bad setting ({error}). Correct it, or download it again.") from None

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
