"""`service`: a systemd unit that keeps a run going."""

import getpass
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lmstream import atomic, disk
from lmstream.commands.changes import read_request
from lmstream.commands.corpora import Corpora
from lmstream.config.load import load_config, split_arguments
from lmstream.config.schema import Config
from lmstream.config.values import duration_seconds
from lmstream.corpus.storage import is_remote, locate
from lmstream.errors import InputError
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from lmstream.run.unit import Unit

# A service inherits nothing from the shell. No secrets here: anyone may read a unit.
_CARRIED = (
    "CUDA_VISIBLE_DEVICES",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "LD_LIBRARY_PATH",
    "OMP_NUM_THREADS",
    "PATH",
    "PYTHONPATH",
    "XDG_CACHE_HOME",
)
_LINGERING = Path("/var/lib/systemd/linger")


@dataclass(frozen=True)
class Service:
    name: str
    unit: Unit

    @property
    def warnings(self) -> list[str]:
        user = getpass.getuser()
        if self.unit.user and "SUDO_USER" in os.environ:
            return [
                "sudo drops variables such as HF_HOME and CUDA_VISIBLE_DEVICES: check the unit's Environment"
            ]
        if self.unit.user or (_LINGERING / user).exists():
            return []
        return [
            f"lingering is off, so the run ends at logout and misses boots: loginctl enable-linger {user}"
        ]

    def install(self) -> str:
        """Writes the unit, and returns what to do next."""
        config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        path = (Path("/etc/systemd/system") if self.unit.user else config_home / "systemd/user") / self.name
        text = self.unit.text()
        try:
            description = text.splitlines()[1]
            if path.exists() and description not in path.read_text().splitlines():
                raise InputError(
                    f"{path} belongs to another run", "remove it, or give this one another --name"
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_file(path, text)
        except OSError as error:
            raise InputError(
                f"cannot write {path}: {error.strerror}", "run this with sudo, or with --user"
            ) from None
        scope = "" if self.unit.user else " --user"
        return (
            f"wrote {path}; start it, now and at every boot, with:\n"
            f"  systemctl{scope} daemon-reload && systemctl{scope} enable --now {self.name}\n"
            f"and follow it with:\n  journalctl{scope} -fu {self.name}"
        )


def plan_service(arguments: Sequence[str], system: bool | None, name: str | None) -> Service:
    config, command, directory = _what_to_run(arguments)
    if name and not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"--name cannot be {name}", "use letters, digits, dots, dashes and underscores")
    name = name or "lmstream-" + re.sub(r"[^\w.-]+", "-", Path(config.run).name, flags=re.ASCII)
    system = os.geteuid() == 0 if system is None else system
    unit = Unit(
        description=f"lmstream run {config.run}",
        command=[sys.executable, "-m", "lmstream", *command],
        directory=directory,
        environment={key: os.environ[key] for key in _CARRIED if key in os.environ},
        mounts=_signs_of_mounts(config),
        # Twice the stall's threshold, so that the alert goes out before the kill.
        watchdog_seconds=math.ceil(2 * duration_seconds(config.train.stall_after)),
        user=(os.environ.get("SUDO_USER") or getpass.getuser()) if system else None,
    )
    return Service(f"{name.removesuffix('.service')}.service", unit)


def _what_to_run(arguments: Sequence[str]) -> tuple[Config, list[str], str]:
    path, overrides = split_arguments(arguments)
    if os.path.isdir(path) if path else not overrides:
        run = RunDirectory.find(path)
        if overrides:
            raise InputError(
                "a service resumes a run as it is", f"apply {overrides[0]} with `lmstream resume` first"
            )
        config = journal.config if (journal := Journal(run)).begun else read_request(run)
        return config, ["resume", str(run.path)], str(run.path)
    config = load_config(path, overrides)
    return config, ["train", *([os.path.abspath(path)] if path else []), *overrides], os.getcwd()


def _signs_of_mounts(config: Config) -> list[str]:
    """A mount point is there before its volume is, so where it can, this names a file."""
    run = RunDirectory.at(config.run)
    corpora = Corpora.find(
        config.data.model_copy(update={"eval": None}) if run.plan.exists() else config.data
    )
    ends = [
        locate(each.root, each.plan.files[end].name)
        for each in corpora.train + corpora.eval
        for end in (0, -1)
    ]
    files = [location for location in ends if not is_remote(location)]
    # Not the cache itself, which may be deleted at any time; nor the default one, which is root's under sudo.
    cache = [Path(config.data.cache).parent] if config.data.cache else []
    places = [disk.nearest_existing(path) for path in (run.request, *cache)]
    return list(dict.fromkeys(map(str, [*places, *files])))
