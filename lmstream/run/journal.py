"""The journal: a run's initial settings, and each later intervention with the step after which it applies."""

import json
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from lmstream import atomic, migrations, phrases, secrets
from lmstream.config import dotted
from lmstream.config.load import to_yaml
from lmstream.config.schema import Config
from lmstream.config.traits import Trait
from lmstream.disk import mount_errors_explained
from lmstream.errors import InputError
from lmstream.formats import to_json, unreadable
from lmstream.migrations import with_redacted_names, without_secrets
from lmstream.run.directory import RunDirectory

Entry = dict[str, Any]
HEALTHY_THROUGH = "well_through"  # the stored name of the last healthy step, here and in checkpoints
_REQUIRED_FIELDS: dict[str, dict[str, type]] = {
    "start": {"settings": dict},
    "change": {"settings": dict},
    "out of memory": {"settings": dict},
    "finish": {"settings": dict, "steps": int, "lr_share": float},
    "fork": {"settings": dict},
    "files": {"plan": int, "source": int, "at": list, "added": list, "gone": dict, "back": list},
    "plan": {"number": int},
    "reading": {"rules": str, "files": list, "offsets": list, "differs": bool},
    "rollback": {"from_step": int, HEALTHY_THROUGH: int, "passed_over": list, "gave_up": bool},
}
_LENGTH = frozenset(dotted.keys_with(Trait.LENGTH))


class Cooldown(NamedTuple):
    """The last `steps` steps of a run that was told to finish after `step`."""

    step: int
    steps: int
    lr_share: float  # the rate that it begins at, as a share of train.lr


class Journal:
    """Reads and extends journal.jsonl, keeps config.yaml in step with it, and gives any step's settings."""

    def __init__(self, run: RunDirectory, copied: Sequence[Entry] | None = None) -> None:
        """Reads the run's journal. Given `copied` entries, it uses those and never touches the disk."""
        self._run, self._is_copy = run, copied is not None
        self._configs: dict[tuple[int, ...], Config] = {}
        # `exposed` has the secrets that an earlier release wrote into the file. The entries show none.
        stored, self.exposed = without_secrets(_read(run) if copied is None else copied)
        if copied is None:  # these settings are of no use without them
            with mount_errors_explained(run.secrets):
                secrets.use([*self.exposed, *secrets.SecretsFile.read(run.secrets).secrets], replace=False)
        # A run with no steps can start over. Older entries stay, because a mirrored journal may only grow.
        start = max((index for index, entry in enumerate(stored) if entry["kind"] == "start"), default=0)
        self.superseded: list[Entry] = stored[:start]
        self.entries: list[Entry] = stored[start:]
        # Performs each write. A live run replaces this with a function that retries while the disk is full.
        self.persist: Callable[[Callable[[], None]], None] = lambda write: write()

    @property
    def started(self) -> bool:
        return bool(self.entries)

    @property
    def config(self) -> Config:
        """The settings with every recorded change applied."""
        return self.config_after(max(entry["step"] for entry in self.entries))

    @property
    def automatic(self) -> list[str]:
        """The settings that the user left to lmstream."""
        return list(self._latest("automatic") or [])

    @property
    def hardware(self) -> str:
        return str(self._latest("hardware"))

    @property
    def base_revision(self) -> str | None:
        """The commit of the Hub model that the run began with, if that is known."""
        return self.entries[0].get("base_revision")

    @property
    def rollbacks(self) -> list[Entry]:
        return [entry for entry in self.entries if entry["kind"] == "rollback"]

    @property
    def plan(self) -> int:
        """The number of times that the corpus has been replanned."""
        return int(self._latest("number") or 0)

    @property
    def planned_after(self) -> int:
        """The step after which the present plan began."""
        return next((entry["step"] for entry in reversed(self.entries) if entry["kind"] == "plan"), 0)

    @property
    def rules(self) -> str | None:
        """The digest of the reading rules that the run last trained under, if it is known."""
        return next((entry["rules"] for entry in reversed(self.entries) if "rules" in entry), None)

    @property
    def readings(self) -> list[Entry]:
        """The entries that took the run from one set of reading rules to the next."""
        return [entry for entry in self.entries if entry["kind"] == "reading"]

    @property
    def requested_config(self) -> Config:
        """The settings without lmstream's own choices: resolved `auto` values and smaller micro-batches."""
        by_user = [entry for entry in self.entries if entry["kind"] != "out of memory"]
        return self._config_from(by_user, self.automatic)

    def check_settings(self) -> None:
        """Raises on invalid settings. Check the run's format first: a later release has other settings."""
        try:
            if self.started:
                self._config_from(self.entries)
        except InputError as error:
            raise unreadable(self._run.journal, ValueError(phrases.first_line(error))) from error

    def begin_again(self) -> None:
        """Makes the next `record` write a new start entry. The file is unchanged until then."""
        self.superseded, self.entries = [*self.superseded, *self.entries], []
        self._configs.clear()

    def config_after(self, step: int) -> Config:
        """Returns the settings for the step after `step`, so a replay meets each change at the same step."""
        in_force = tuple(
            index for index, entry in enumerate(self.entries) if "settings" in entry and entry["step"] <= step
        )
        if in_force not in self._configs:
            self._configs[in_force] = self._config_from([self.entries[index] for index in in_force])
        return self._configs[in_force]

    def cooldown_after(self, step: float) -> Cooldown | None:
        """Returns the cool-down in force for the step after `step`. A later change of length cancels one."""
        for entry in reversed(self.entries):
            if entry["step"] <= step and not _LENGTH.isdisjoint(entry.get("settings", ())):
                is_finish = entry["kind"] == "finish"
                return Cooldown(entry["step"], entry["steps"], entry["lr_share"]) if is_finish else None
        return None

    def file_changes(self, plan: int, source: int) -> list[Entry]:
        """Returns the files that a source gained and lost under a plan, by following or by new rules."""
        entries: list[Entry] = []
        for entry in self.entries:
            if entry["kind"] in ("files", "reading"):
                entries += entry.get("files", [entry])
        return [entry for entry in entries if (entry["plan"], entry["source"]) == (plan, source)]

    def answer_to(self, request: str) -> Entry | None:
        """Returns the entry that carried out a request from `lmstream set` or `lmstream finish`."""
        return next((entry for entry in self.entries if entry.get("request") == request), None)

    def record(
        self,
        step: int,
        config: Config,
        now: Collection[str],
        automatic: list[str],
        hardware: str,
        revision: str | None = None,
        rules: str | None = None,
    ) -> None:
        """Records `config` as the settings. Keys in `now` apply at once, not at a later recorded step."""
        settings = dotted.settings_of(config)
        if self.started:
            pending = dotted.differences(self.config_after(step), config)
            early = {key: value for key, value in pending.items() if key in now}
            settings = dotted.differences(self.config, config) | early
        if settings or set(automatic) != set(self.automatic) or hardware != self.hardware:
            kind, base = (
                ("change", {}) if self.started else ("start", {"base_revision": revision, "rules": rules})
            )
            self.add(kind, step, settings=settings, automatic=automatic, hardware=hardware, **base)
        elif not self._is_copy:
            self.persist(partial(atomic.update_file, self._run.config, to_yaml(config)))

    def add(self, kind: str, step: int, **details: Any) -> None:
        entries = [*self.entries, {"kind": kind, "step": step, "time": time.time(), **details}]
        if not self._is_copy:
            self.persist(partial(self._write, entries))
        self.entries = entries

    def with_redacted_names(self, plan: dict[str, Any]) -> dict[str, Any]:
        """Returns the run's plan without the `exposed` secrets in its files' names."""
        return dict(with_redacted_names(plan, self.exposed))

    def rewrite(self) -> None:
        """Writes the same entries again, without the `exposed` secrets."""
        self._write_entries(self.entries)

    def _write(self, entries: Sequence[Entry]) -> None:
        if "settings" in entries[-1]:
            # config.yaml goes first: after a kill between the two writes, it looks like an edit to apply.
            atomic.update_file(self._run.config, to_yaml(self._config_from(entries)))
        self._write_entries(entries)

    def _write_entries(self, entries: Sequence[Entry]) -> None:
        lines = (to_json(entry) + "\n" for entry in [*self.superseded, *entries])
        atomic.write_file(self._run.journal, "".join(lines))

    def _config_from(self, entries: Sequence[Entry], defaults: Collection[str] = ()) -> Config:
        changes = (change for entry in entries for change in entry.get("settings", {}).items())
        settings = {key: value for key, value in changes if key not in defaults}
        old = migrations.implied_settings(entries[0]["settings"] if entries else {})
        return dotted.build(old | settings | {"run": str(self._run.path)})

    def _latest(self, field: str) -> Any:
        return next((entry[field] for entry in reversed(self.entries) if field in entry), None)


def _read(run: RunDirectory) -> list[Entry]:
    try:
        with mount_errors_explained(run.journal):
            content = run.journal.read_bytes() if run.journal.exists() else b""
        return [_parse(line, number) for number, line in enumerate(content.splitlines(), 1)]
    except (OSError, ValueError) as error:
        raise unreadable(run.journal, error) from error


def _parse(line: bytes, number: int) -> Entry:
    try:
        entry = dict(json.loads(line))
        fields = {"kind": str, "step": int} | _REQUIRED_FIELDS.get(entry["kind"], {})
        is_valid = all(isinstance(entry[name], kind) for name, kind in fields.items())
    except (ValueError, TypeError, KeyError):
        is_valid = False
    if not is_valid:
        raise ValueError(f"line {number} is not an entry")
    if number == 1 and entry["kind"] != "start":
        raise ValueError("the run's start is missing")
    return entry
