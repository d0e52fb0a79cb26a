"""Keeps a run's secrets in its secrets.json, and out of its other files."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmstream.base import atomic, disk, migrations, secrets
from lmstream.base.config import dotted
from lmstream.base.config.load import to_yaml
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError
from lmstream.base.formats import RUN_FORMAT, read_document, to_json
from lmstream.base.redaction import REDACTED, redact_text
from lmstream.base.run_directory import RunDirectory
from lmstream.base.secrets import Secret, SecretsFile
from lmstream.run.checkpoint_store import MANIFEST, STATE, checksum
from lmstream.run.journal import Journal, JournalReader
from lmstream.run.request import read_request
from lmstream.training.launch.resolve import edited_config


def use_secrets(run: RunDirectory, given: Config | None = None) -> SecretsFile:
    """Has this process use the run's secrets, or the newer ones that `train` was given. Writes nothing."""
    stored = SecretsFile.read(run.secrets)
    stored.add_given(secrets.secrets_in(dotted.settings_of(given)) if given else [])
    secrets.use(stored.secrets)
    return stored


@contextmanager
def secrets_in_use(run: RunDirectory, given: Config | None, reader: JournalReader) -> Iterator[None]:
    """Cleans the run's files and uses its secrets, and again if the block restores it from its mirror."""
    atomic.clear_leftovers(run.checkpoints)  # brings back one that was being cleaned at a kill
    clean_files(run, reader)
    use_secrets(run, given)
    before = reader.version()
    yield
    if reader.version() != before:  # an earlier release may have written the mirror
        clean_files(run, reader)
        use_secrets(run, given)


def store_secrets(run: RunDirectory, given: Config | None, overrides: Mapping[str, Any]) -> bool:
    """Stores the secrets of a command that was accepted. Returns whether any of them is new."""
    stored = use_secrets(run, given)
    if asked := {key: value for key, value in overrides.items() if key in secrets.SETTINGS}:
        stored.add(secrets.protect(dotted.settings_of(read_request(run)) | asked)[1])
        secrets.use(stored.secrets)
    return stored.write()


def clean_files(run: RunDirectory, reader: JournalReader | None = None) -> None:
    """Moves to secrets.json what an earlier release left in the run's files, or a user typed into one."""
    try:
        request = read_document(run.request, RUN_FORMAT)
        journal = reader.latest() if reader else Journal(run)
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
    if journal.exposed:
        _redact_evaluation_set(run.evaluation_set, exposed)
        for path in list(run.checkpoints.glob("[!.]*")):
            _redact_checkpoint(path, exposed)
    if journal.exposed and run.plan.exists():
        plan = migrations.with_redacted_names(read_document(run.plan, RUN_FORMAT), journal.exposed)
        atomic.update_file(run.plan, to_json(plan) + "\n")
    if edited and in_config:
        atomic.update_file(run.config, to_yaml(edited))
    if in_request:
        atomic.update_file(run.request, to_json(request, indent=2) + "\n")
    if journal.exposed:
        journal.rewrite()


def _redacted(stored: Any, exposed: list[Secret]) -> Any:
    """Removes the secrets from messages, in which a file's name may be all that is left of its URL."""
    parts = secrets.all_hidden_parts(exposed)
    # A name began after the last slash, even if that was within a token.
    tails = [whole.rpartition("/")[2] for whole, _ in parts if whole[0] == "?" and "/" in whole]

    def redact(text: str) -> str:
        for whole, redacted in parts:
            text = text.replace(whole, redacted)
        for tail in filter(None, tails):
            text = re.sub(rf'(?<![^\s"]){re.escape(tail)}(?=[,:] )', REDACTED, text)
        return text

    return secrets.map_strings(stored, redact)


def _redact_file(path: Path, exposed: list[Secret]) -> None:
    if path.exists():
        text = _redacted(path.read_text("utf-8", "replace"), exposed)
        # A backslash ends a URL here, because in JSON it begins an escape.
        atomic.update_file(path, "\\".join(map(redact_text, text.split("\\"))))


def _redact_evaluation_set(path: Path, exposed: list[Secret]) -> None:
    """It keeps the warnings about data.eval, which each start shows again."""
    from lmstream.data import shard  # loads numpy, which `set` otherwise does without

    try:
        arrays, notes = shard.unpack(path)
    except shard.UNREADABLE:  # whatever reads it reports that
        return
    if (redacted := _redacted(notes, exposed)) != notes:
        atomic.write_file(path, shard.pack("evaluation", arrays, redacted))


def _redact_checkpoint(path: Path, exposed: list[Secret]) -> None:
    """Replaces the whole folder, so that no kill can leave a state that differs from its checksum."""
    try:
        state = json.loads((path / STATE).read_bytes())
        manifest = json.loads((path / MANIFEST).read_bytes())
        is_whole = manifest["files"][STATE] == checksum(path / STATE)
    except (OSError, ValueError, KeyError, TypeError):  # whatever loads it reports that
        return
    if not is_whole or (redacted := _redacted(state, exposed)) == state:
        return
    with atomic.new_folder(path, parents=False) as folder:
        for source in path.rglob("*"):
            if source.is_file() and source not in (path / STATE, path / MANIFEST):
                disk.link_or_copy(source, folder / source.relative_to(path))
        (folder / STATE).write_text(json.dumps(redacted, indent=2))
        manifest["files"][STATE] = checksum(folder / STATE)
        (folder / MANIFEST).write_text(to_json(manifest, indent=2))
