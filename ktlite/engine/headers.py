"""A model's sizes, without its weights."""

from typing import Any

from msgspec.structs import replace

from ktlite.checkpoint.locate import locate_headers
from ktlite.config import Config
from ktlite.engine.assembly import describe_model
from ktlite.engine.assumed import assume_machine
from ktlite.family.contract import Architecture
from ktlite.models import family_of, open_model
from ktlite.plan.dense import dense_work
from ktlite.plan.summary import summarize


def describe_without_weights(config: Config) -> Architecture:
    """Of a Hugging Face id, only the config and the headers are fetched. So its weights cannot be read."""
    with locate_headers(config.model, family_of) as path:
        return describe_model(open_model(path, draft=config.draft), config)


def summarize_plan(config: Config) -> dict[str, Any]:
    """As `ktlite plan` shows it."""
    with locate_headers(config.model, family_of) as path:
        checkpoint = open_model(path, draft=config.draft)
        model = describe_model(checkpoint, config)
        dense = dense_work(checkpoint, describe_model(checkpoint, replace(config, speculate="off")))
        file_bytes = sum(stamp.size for stamp in checkpoint.weight_files.values())
    return summarize(model, dense, file_bytes, config, assume_machine(config))
