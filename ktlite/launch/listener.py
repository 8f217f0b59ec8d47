"""The HTTP socket, and who may use it."""

import errno
import ipaddress
import os
import socket
from pathlib import Path

from ktlite.config import Config
from ktlite.errors import ConfigError
from ktlite.launch.defaults import request_defaults
from ktlite.server import ServerSettings


def listen(config: Config) -> tuple[socket.socket, ServerSettings]:
    """Before anything is loaded, so that a port in use or an unsafe address is reported at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot find --host {config.host!r}: {error}. Use an address of this machine.") from error
    settings = server_settings(config, is_open=not ipaddress.ip_address(address[0]).is_loopback)
    try:
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        in_use = error.errno == errno.EADDRINUSE
        remedy = "Stop what uses it, or choose another --port." if in_use else "Check --host and --port."
        reason = os.strerror(error.errno or 0)
        raise ConfigError(f"Cannot listen on {config.host}:{config.port}: {reason}. {remedy}") from error
    # Tokens are small writes, and accepted sockets inherit this.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, settings


def server_settings(config: Config, is_open: bool) -> ServerSettings:
    """`is_open` says that other machines can reach the address."""
    key = _api_key(config)
    if is_open and key is None and not config.allow_no_api_key:
        raise ConfigError(
            f"Other machines can reach --host {config.host}, so it needs a key: use --api-key-file or set "
            "KTLITE_API_KEY. To serve without one, add --allow-no-api-key."
        )
    # A web page that rebinds a name to this address has no key, so with a key any name is safe.
    any_host = is_open and key and not config.allowed_host
    hosts = ("*",) if any_host else (config.host, *config.allowed_host)
    return ServerSettings(
        api_key=key,
        allowed_hosts=hosts,
        allowed_origins=config.allowed_origin,
        max_queue=config.max_queue,
        defaults=request_defaults(config),
    )


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _api_key(config: Config) -> str | None:
    if config.api_key_file is None:
        return os.environ.get("KTLITE_API_KEY", "").strip() or None
    try:
        key = Path(config.api_key_file).expanduser().read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read --api-key-file: {error}") from error
    if len(key.splitlines()) != 1:
        raise ConfigError(f"--api-key-file {config.api_key_file} must hold the key on one line, and nothing else.")
    return key
