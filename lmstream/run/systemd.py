"""Tells systemd how the service is doing, by the sd_notify protocol."""

import os
import socket
from contextlib import suppress


def tell_systemd(*assignments: str) -> None:
    """Does nothing outside a `Type=notify` service."""
    address = os.environ.get("NOTIFY_SOCKET")
    if address:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            lines = "\n".join(" ".join(assignment.split()) for assignment in assignments)
            abstract = address.startswith("@")
            channel.sendto(lines.encode(errors="replace"), "\0" + address[1:] if abstract else address)
