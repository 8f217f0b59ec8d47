"""A model's sizes, without its weights."""

from ktlite.checkpoint import open_checkpoint
from ktlite.checkpoint.locate import locate_headers
from ktlite.config import Config
from ktlite.engine.assembly import describe_model
from ktlite.family.contract import Architecture
from ktlite.models import family_of


def describe_without_weights(config: Config) -> Architecture:
    """Of a Hugging Face id, only the config and the headers are fetched. So its weights cannot be read."""
    with locate_headers(config.model, family_of) as folder:
        return describe_model(open_checkpoint(folder), config)
