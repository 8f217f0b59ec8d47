"""The HTTP front end: three API dialects over one `Backend`."""

from server.app import create_app
from server.settings import ServerSettings

__all__ = ["ServerSettings", "create_app"]
