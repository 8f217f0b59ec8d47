"""The settings that stand in for what a request leaves open."""

from ktlite.config import Config
from ktlite.server.backend import Sampling
from ktlite.server.defaults import RequestDefaults
from ktlite.server.dialects.thinking import LEVELS

_SWITCH = {"on": True, "off": False, "auto": None}


def request_defaults(config: Config) -> RequestDefaults:
    effort = config.reasoning_effort
    return RequestDefaults(
        sampling=Sampling(
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=0 if config.top_k == -1 else config.top_k,
            min_p=config.min_p,
            presence_penalty=config.presence_penalty,
            frequency_penalty=config.frequency_penalty,
            repetition_penalty=config.repetition_penalty,
        ),
        max_tokens=config.max_tokens,
        thinking=_SWITCH[config.reasoning],
        reasoning_budget=0 if config.reasoning == "off" else None,  # which also holds a model that has no switch
        effort=effort if isinstance(effort, int) else LEVELS.get(effort),
    )
