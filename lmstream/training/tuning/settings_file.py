"""The settings file that `tune` writes."""

import zlib
from pathlib import Path

from lmstream.base import atomic, disk, secrets
from lmstream.base.config import dotted
from lmstream.base.config.load import parse_changes, to_settings_file
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError
from lmstream.training.tuning.report import describe_candidate
from lmstream.training.tuning.trial import Candidate, RealRun, step_size, with_candidate


def check_target(path: Path) -> None:
    """Hours of trials must not end in a file that cannot be written, or in the loss of the user's own."""
    if path.exists():
        header, _, body = (path.read_bytes() if path.is_file() else b"").partition(b"\n")
        if header != _header(body):
            raise InputError(f"{path} exists, and is not as tune wrote it", "give --to a new file")
    if not disk.can_write(path.absolute().parent):
        raise InputError(f"cannot write to {path.absolute().parent}", "give --to a file in a writable folder")


def write_choice(path: Path, given: dotted.Settings, config: Config, best: Candidate, real: RealRun) -> None:
    """Writes the user's settings with the best values. A file that has a token is for its owner alone."""
    chosen = with_candidate(config, best)
    values = dotted.settings_of(chosen)
    settings = {key: values[key] for key in [*given, *parse_changes(best, lambda: config)]}
    if chosen.train.steps:  # the trials have compared batch sizes on equal tokens
        settings["train.steps"] = round(chosen.train.steps / step_size(chosen, real))
    body = f"# It chose {describe_candidate(best)}.\n{to_settings_file(settings)}".encode()
    check_target(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.new_file(path) as temporary:
        temporary.touch(0o600 if secrets.secrets_in(settings) else 0o666)
        temporary.write_bytes(_header(body) + b"\n" + body)


def _header(body: bytes) -> bytes:
    return b"# Written by `lmstream tune`, which replaces it unless it is edited (%08x)." % zlib.crc32(body)
