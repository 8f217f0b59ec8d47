"""Tells systemd how a service of `Type=notify` stands."""

import logging
import os
import socket

log = logging.getLogger(__name__)


def notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):  # in the abstract namespace
            address = f"\0{address[1:]}"
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
                connection.sendto(state.encode(), address)
        except OSError as error:
            log.warning("Cannot tell systemd %s: %s", state, error)
