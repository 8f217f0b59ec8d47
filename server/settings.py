from dataclasses import dataclass, field

from ktlite.server.defaults import RequestDefaults


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    api_key: str | None = field(default=None, repr=False)  # None accepts any key, and none
    allowed_hosts: tuple[str, ...] = ()  # names accepted in `Host` beside the loopback ones; "*" accepts all
    allowed_origins: tuple[str, ...] = ()  # web pages that may call the server; "*" accepts all
    max_queue: int = 256  # replies in progress, running or waiting
    defaults: RequestDefaults = field(default_factory=RequestDefaults)
    keep_alive_seconds: float = 10.0
    stall_seconds: float = 120.0  # how long a client may leave a stream unread before its request is aborted
