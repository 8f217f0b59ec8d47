"""The front end's side of the scheduler's pipes."""

from ktlite.client.engine_client import EngineClient

__all__ = ["EngineClient"]
