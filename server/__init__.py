"""The HTTP front end: three API dialects over one `Backend`."""

from ktlite.server.app import create_app
from ktlite.server.settings import ServerSettings

__all__ = ["ServerSettings", "create_app"]
