"""A model's sizes, without its weights."""

from typing import Any

from ktlite.checkpoint.locate import locate_headers
from ktlite.config import Config
from ktlite.engine.assembly import describe_model
from ktlite.engine.assumed import assume_machine
from ktlite.engine.gpu_formats import refuse_on_gpu, why_not_on_gpu
from ktlite.family.contract import Architecture
from ktlite.models import family_of, open_model
from ktlite.plan.summary import summarize


def describe_without_weights(config: Config) -> Architecture:
    """Of a Hugging Face id, only the config and the headers are fetched. So its weights cannot be read."""
    with locate_headers(config.model, family_of) as path:
        checkpoint = open_model(path, draft=config.draft)
        architecture = describe_model(checkpoint, config)
        refuse_on_gpu(checkpoint, config)
        return architecture


def summarize_plan(config: Config) -> dict[str, Any]:
    """As `ktlite plan` shows it. A model that the GPU cannot run is planned for all the same, with a notice."""
    with locate_headers(config.model, family_of) as path:
        checkpoint = open_model(path, draft=config.draft)
        architecture = describe_model(checkpoint, config)
    summary = summarize(architecture, config, assume_machine(config))
    if summary["gpu"] and (reason := why_not_on_gpu(checkpoint)):
        summary["notices"] = (reason, *summary["notices"])
    return summary
