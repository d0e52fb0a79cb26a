"""Keeps a run's secrets in its secrets.json, and out of its other files."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmstream import atomic, secrets
from lmstream.config import dotted
from lmstream.config.load import to_yaml
from lmstream.config.schema import Config
from lmstream.errors import InputError
from lmstream.formats import RUN_FORMAT, read_document, to_json
from lmstream.launch.resolve import edited_config
from lmstream.redaction import redact_text
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from lmstream.run.request import read_request
from lmstream.secrets import Secret, SecretsFile


def use_secrets(run: RunDirectory, given: Config | None = None) -> SecretsFile:
    """Has this process use the run's secrets, or the newer ones that `train` was given. Writes nothing."""
    stored = SecretsFile.read(run.secrets)
    stored.add_given(secrets.secrets_in(dotted.settings_of(given)) if given else [])
    secrets.use(stored.secrets)
    return stored


def store_secrets(run: RunDirectory, given: Config | None, overrides: Mapping[str, Any]) -> bool:
    """Stores the secrets of a command that was accepted. Returns whether any of them is new."""
    stored = use_secrets(run, given)
    if asked := {key: value for key, value in overrides.items() if key in secrets.SETTINGS}:
        stored.add(secrets.protect(dotted.settings_of(read_request(run)) | asked)[1])
        secrets.use(stored.secrets)
    return stored.write()


def clean_files(run: RunDirectory) -> None:
    """Moves to secrets.json what an earlier release left in the run's files, or a user typed into one."""
    try:
        request = read_document(run.request, RUN_FORMAT)
        journal = Journal(run)
    except InputError:  # the run is new, or has damage that resolving the request reports
        return
    request["settings"], in_request = secrets.protect(request.get("settings", {}))
    edited = None
    if journal.started:
        with suppress(InputError):
            edited = edited_config(run, journal)
    in_config = secrets.secrets_in(dotted.settings_of(edited)) if edited else []
    if not (exposed := [*in_request, *journal.exposed, *in_config]):
        return
    stored, found = SecretsFile.read(run.secrets), SecretsFile(run.secrets)
    found.add_given(in_request)
    found.add([*journal.exposed, *stored.secrets, *in_config])
    found.given |= stored.given
    found.write()
    # The journal goes last, so that after a kill the next start finds its secrets, and does all this again.
    if in_request or journal.exposed:
        for path in (run.log, run.status):
            _redact_file(path, exposed)
    if journal.exposed and run.plan.exists():
        plan = journal.with_redacted_names(read_document(run.plan, RUN_FORMAT))
        atomic.update_file(run.plan, to_json(plan) + "\n")
    if edited and in_config:
        atomic.update_file(run.config, to_yaml(edited))
    if in_request:
        atomic.update_file(run.request, to_json(request, indent=2) + "\n")
    if journal.exposed:
        journal.rewrite()


def _redact_file(path: Path, exposed: list[Secret]) -> None:
    if not path.exists():
        return
    text = path.read_text("utf-8", "replace")
    for secret in exposed:
        for whole, redacted in secrets.hidden_parts(secret):
            text = text.replace(whole, redacted)
    # A backslash ends a URL here, because in JSON it begins an escape.
    atomic.update_file(path, "\\".join(map(redact_text, text.split("\\"))))
