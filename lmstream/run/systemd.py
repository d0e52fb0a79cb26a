"""Writes a systemd unit for a run, and reports to systemd by the sd_notify protocol."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from lmstream.errors import InputError
from lmstream.phrases import printable


def notify_systemd(*assignments: str) -> None:
    """Sends assignments such as `READY=1` to systemd. Does nothing outside a `Type=notify` service."""
    address = os.environ.get("NOTIFY_SOCKET")
    if address:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            lines = "\n".join(" ".join(assignment.split()) for assignment in assignments)
            abstract = address.startswith("@")
            channel.sendto(lines.encode(errors="replace"), "\0" + address[1:] if abstract else address)


@dataclass(frozen=True)
class Unit:
    """The unit file of a training service. Each kind of setting in it has its own quoting rules."""

    description: str
    command: Sequence[str]
    directory: str
    environment: Mapping[str, str]
    mounts: Sequence[str]  # paths that exist only once their volumes are mounted
    watchdog_seconds: int
    user: str | None  # None for a user unit
    secrets_file: str  # holds the variables that must not be in the unit; it need not exist

    def text(self) -> str:
        network = ["Wants=network-online.target", "After=network-online.target remote-fs.target"]
        lines = [
            "[Unit]",
            f"Description={_plain(self.description)}",
            *(network if self.user else []),
            f"RequiresMountsFor={' '.join(_quoted(_one_line(path)) for path in self.mounts)}",
            "StartLimitIntervalSec=0",
            "",
            "[Service]",
            "Type=notify",
            "NotifyAccess=all",  # with several processes, it is not the main one that reports
            *([f"User={_plain(self.user)}"] if self.user else []),
            f"WorkingDirectory={_plain(self.directory)}",
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in self.environment.items()),
            f"EnvironmentFile=-{_plain(self.secrets_file)}",
            "# A volume that is mounted late fails one of these, and the start is tried again.",
            *(f"ExecStartPre={_command(['test', '-e', path])}" for path in self.mounts),
            f"ExecStart={_command(self.command)}",
            "Restart=on-failure",
            "RestartSec=60",
            "RestartPreventExitStatus=2 3 4",
            f"WatchdogSec={self.watchdog_seconds}",
            "WatchdogSignal=SIGKILL",
            "TimeoutStartSec=15min",
            "TimeoutStopSec=15min",
            "KillMode=mixed",
            "",
            "[Install]",
            f"WantedBy={'multi-user' if self.user else 'default'}.target",
        ]
        return "\n".join(lines) + "\n"


def _command(words: Sequence[str]) -> str:
    # systemd takes no escapes in the program's own path, so a path that needs them is run through env.
    program = ["/usr/bin/env"] if re.search(r"""[$"'\\]""", words[0]) else []
    return " ".join(_quoted(word.replace("$", "$$")) for word in [*program, *words])


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w/.=+,-]+", word):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return '"' + _one_line(re.sub("[\x00-\x1f\x7f]", lambda match: f"\\x{ord(match[0]):02x}", escaped)) + '"'


def _plain(text: str) -> str:
    """Escapes an unquoted value. A final space or backslash would be lost, so a slash is put after it."""
    return _one_line(text).replace("%", "%%") + ("/" if text.endswith((" ", "\\")) else "")


def _one_line(text: str) -> str:
    if printable(text) != text or "\n" in text:
        raise InputError(f"a systemd unit cannot hold {text!a}", "rename it, without control characters")
    return text
