"""`service`: prints or installs a systemd unit that keeps a run going."""

import getpass
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lmstream.base import atomic, disk
from lmstream.base.config.load import load_config, parse_overrides, split_arguments
from lmstream.base.config.schema import Config
from lmstream.base.config.values import duration_seconds
from lmstream.base.errors import InputError
from lmstream.base.run_directory import RunDirectory
from lmstream.base.secrets import COMMAND, protect
from lmstream.data.corpora import Corpora
from lmstream.data.files.storage import is_remote, locate
from lmstream.run.journal import Journal
from lmstream.run.request import read_request
from lmstream.run.systemd import Unit, may_hold_secret, split_environment

_LINGER_DIR = Path("/var/lib/systemd/linger")


@dataclass(frozen=True)
class Service:
    """A systemd unit for a run, with the file name that it is installed under."""

    name: str
    unit: Unit
    secrets: Sequence[str]  # the environment variables that were left out of the unit

    def warnings(self) -> Iterator[str]:
        if self.secrets:
            yield (
                f"anyone may read a unit, so these possible secrets are left out: {', '.join(self.secrets)}\n"
                f"  if the run needs them, put NAME=value lines in {self.unit.secrets_file}, with mode 600"
            )
        user = getpass.getuser()
        if self.unit.user and "SUDO_USER" in os.environ:
            yield (
                "sudo drops variables such as HF_HOME and CUDA_VISIBLE_DEVICES: check the unit's Environment"
            )
        if not self.unit.user and not (_LINGER_DIR / user).exists():
            yield (
                f"lingering is off, so the run ends at logout and misses boots: loginctl enable-linger {user}"
            )

    def install(self) -> str:
        """Writes the unit file, and returns the instructions for starting it."""
        folder = Path("/etc/systemd/system") if self.unit.user else _config_home() / "systemd/user"
        path = folder / self.name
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
    name = name.removesuffix(".service")
    environment, secrets = split_environment(os.environ)  # a service inherits nothing from the shell
    unit = Unit(
        description=f"lmstream run {config.run}",
        command=[sys.executable, "-m", "lmstream", *command],
        directory=directory,
        environment=environment,
        mounts=_mounted_paths(config),
        # Twice train.stall_after, so that the stall alert is sent before systemd kills the run.
        watchdog_seconds=math.ceil(2 * duration_seconds(config.train.stall_after)),
        user=(os.environ.get("SUDO_USER") or getpass.getuser()) if system else None,
        secrets_file=str((Path("/etc") if system else _config_home()) / "lmstream" / f"{name}.env"),
    )
    return Service(f"{name}.service", unit, secrets)


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config").absolute()


def _what_to_run(arguments: Sequence[str]) -> tuple[Config, list[str], str]:
    """Returns the run's settings, the arguments for lmstream, and the working directory."""
    path, overrides = split_arguments(arguments)
    if os.path.isdir(path) if path else not overrides:
        run = RunDirectory.find(path)
        if overrides:
            raise InputError(
                "a service resumes a run as it is", f"apply {overrides[0]} with `lmstream resume` first"
            )
        config = journal.config if (journal := Journal(run)).started else read_request(run)
        return config, ["resume", str(run.path)], str(run.path)
    if secret := next(filter(_shows_secret, overrides), None):
        raise InputError(
            f"{secret.partition('=')[0]} may hold a password or a token, and anyone may read a unit",
            "put that setting in a YAML file that only you can read, and name the file instead",
        )
    config = load_config(path, overrides)
    return config, ["train", *([os.path.abspath(path)] if path else []), *overrides], os.getcwd()


def _shows_secret(override: str) -> bool:
    settings, found = protect(parse_overrides(override))
    return any(each is not settings.get(COMMAND) or may_hold_secret(each.reveal()) for each in found)


def _mounted_paths(config: Config) -> list[str]:
    """Returns paths that the unit waits for: files if possible, as a mount point exists while unmounted."""
    run = RunDirectory.at(config.run)
    data = config.data.model_copy(update={"eval": None}) if run.plan.exists() else config.data
    corpora = Corpora.find(data)
    sources = corpora.train + corpora.eval
    ends = [locate(each.root, each.plan.files[end].name) for each in sources for end in (0, -1)]
    if data.follow:  # any file of a followed corpus may vanish
        ends = [each.root for each in sources]
    files = [location for location in ends if not is_remote(location)]
    # Use the cache's parent, as the cache may be deleted. Skip the default cache: under sudo it is root's.
    cache = [Path(config.data.cache).parent] if config.data.cache else []
    paths = [disk.nearest_existing(path) for path in (run.request, *cache)]
    return list(dict.fromkeys(map(str, [*paths, *files])))
