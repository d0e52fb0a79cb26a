"""Writes a run's systemd unit, with the environment that it needs, and reports to systemd by sd_notify."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from lmstream.base.errors import InputError
from lmstream.base.phrases import printable
from lmstream.base.redaction import redact_text

_EXACT_NAMES = (
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "XDG_CACHE_HOME", "TMPDIR", "CC", "CXX"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "STORAGE_EMULATOR_HOST"),
)
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")  # in upper or lower case
_LIBRARIES = (
    *("CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_TF32_", "HIP_", "ROCR_", "HSA_"),
    *("NCCL_", "RCCL_", "GLOO_", "FI_", "UCX_"),
    *("PYTORCH_", "TORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "TRITON_", "TRANSFORMERS_", "TOKENIZERS_"),
    *("OMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "MALLOC_", "RAYON_"),
)
_CLOUDS = (
    "HF_",
    "HUGGINGFACE_",
    "HUGGING_FACE_",
    "AWS_",
    "S3FS_",
    "GOOGLE_",
    "GCSFS_",
    "AZURE_",
    "FSSPEC_",
    "WANDB_",
    "MLFLOW_",
)

# Credentials have too many names to list, so a cloud variable is copied only if its name is known to be safe.
_HARMLESS_NAME = re.compile(
    r"_(ENDPOINT|ENDPOINT_URL\w*|REGION|PROFILE|PROJECT|ACCOUNT_NAME|ROLE_ARN|MODE|VERBOSITY"
    r"|ENTITY|BASE_URL|RUN_GROUP|TAGS|TRACKING_URI|EXPERIMENT_NAME|(?<=WANDB_)NAME"
    r"|TIMEOUT|BYTES|SIZE|HOME|CACHE|DIR|FILE|PATH|CA_BUNDLE|APPLICATION_CREDENTIALS)$"
)
_SWITCH_OR_SMALL_NUMBER = re.compile(r"true|false|yes|no|on|off|\d{0,3}", re.IGNORECASE)
_SECRET_WORD = "(TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|KEY|AUTH(ORIZATION)?|CREDENTIALS?|SIGNATURE)"
_SECRET_NAME = re.compile(rf"_(API|ACCESS|AUTH|SECRET|PRIVATE)?{_SECRET_WORD}(_|$)")
_LETTERS_AND_DIGITS = r"(?<![\w/.-])(?=[\w-]*\d)(?=[\w-]*[a-z])[\w-]{6,}(?![\w/.-])"  # as tokens are
# Any URL in a command counts, because a webhook's address is itself a secret.
_SECRET_IN_COMMAND = re.compile(
    rf"://|\bBearer\s|\s(-u|--user)\s|{_SECRET_WORD}[\s:=]|{_LETTERS_AND_DIGITS}", re.IGNORECASE
)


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


def split_environment(environment: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Returns the variables to write into a unit, and the names of those left out as possible secrets."""
    needed = {name: value for name, value in sorted(environment.items()) if _is_needed(name)}
    secrets = [name for name, value in needed.items() if _may_be_secret(name, value)]
    return {name: value for name, value in needed.items() if name not in secrets}, secrets


def _has_secret_url(text: str) -> bool:
    return redact_text(text) != text


def may_hold_secret(command: str) -> bool:
    return bool(_SECRET_IN_COMMAND.search(command))


def _is_needed(name: str) -> bool:
    known = name in _EXACT_NAMES or name.upper() in _PROXIES or name.startswith(_LIBRARIES + _CLOUDS)
    return known and bool(re.fullmatch(r"\w+", name, re.ASCII))  # systemd takes no other names


def _may_be_secret(name: str, value: str) -> bool:
    if name.upper() in _PROXIES:
        return "@" in value  # a proxy's address may lack its scheme
    if _HARMLESS_NAME.search(name) or _SWITCH_OR_SMALL_NUMBER.fullmatch(value):
        return _has_secret_url(value) or value.lstrip().startswith("{")  # a key file's content, not its path
    return name.startswith(_CLOUDS) or bool(_SECRET_NAME.search(name)) or _has_secret_url(value)
