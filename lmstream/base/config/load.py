"""Settings from a YAML file and from `dotted.key=value` overrides."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml

from lmstream.base import disk, secrets
from lmstream.base.config.dotted import Settings, build, flatten, nested, settings_of, with_changes
from lmstream.base.config.limits import MOST_BYTES, check_limits
from lmstream.base.config.schema import Config
from lmstream.base.config.sources import WEIGHT_KEY, with_weights
from lmstream.base.errors import InputError, mount_unavailable

Overrides = Iterable[str] | Mapping[str, Any] | None
Given = Config | os.PathLike[str] | Overrides  # a string is the path of a YAML file
# Text pasted from a web page has unusual spaces, which YAML reads as letters. This finds one next to a key.
_ODD_SPACE = re.compile(r"^[ -]*+(?:[\w.]++ *+:?+ *+)?+([\xa0\u2000-\u200d\u202f\u2060\u3000])", re.MULTILINE)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read: YAML's guesses spoil `5e-5`, `007` and `no`."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} appears twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^(~|null|Null|NULL|)$"), None)
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), None)
yaml.SafeDumper.add_representer(secrets.Secret, lambda dumper, secret: dumper.represent_str(str(secret)))


def load_config(path: str | os.PathLike[str] | None = None, overrides: Overrides = None) -> Config:
    """Loads settings. `overrides` is a list of `dotted.key=value`, or a mapping of keys to values."""
    return config_from(read_settings(path, overrides), path)


def config_from(settings: Settings, path: str | os.PathLike[str] | None) -> Config:
    """A run that the settings do not name is named after their file, or else after the model."""
    return build(_with_run(settings, path))


def settings_from(given: Given, model: str | os.PathLike[str] | None = None) -> Settings:
    """Reads what a Python function was given. A run that is not named there is named after `model`."""
    if isinstance(given, Config):
        secrets.use(secrets.secrets_in(settings := settings_of(given)))
        return settings
    if isinstance(given, str | os.PathLike):
        return _with_run(read_settings(given, None), given)
    return _with_run(parse_overrides(given), None, model)


def _with_run(settings: Settings, path: str | os.PathLike[str] | None, model: object = None) -> Settings:
    if settings.get("run") is not None:
        return settings
    name = (
        Path(path).stem
        if path
        else Path(os.path.abspath(str(model or settings.get("model.name", "model")))).name
    )
    return settings | {"run": f"runs/{name}"}


def read_settings(path: str | os.PathLike[str] | None, overrides: Overrides) -> Settings:
    """Returns only the settings that the file and the overrides give, without defaults."""
    settings = read_file(Path(path)) if path else {}
    if path and Path(path).name == "config.yaml":  # a run's own, whose secrets lie beside it
        stored = secrets.SecretsFile.read(Path(path).with_name(secrets.SECRETS_FILE))
        settings = secrets.with_secrets(settings, stored.secrets)
    return settings | parse_overrides(overrides)


def split_arguments(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Splits a command line into its optional leading path and the overrides after it."""
    if arguments and ("=" not in arguments[0] or os.path.exists(arguments[0])):
        return arguments[0], list(arguments[1:])
    return None, list(arguments)


def parse_overrides(overrides: Overrides) -> Settings:
    return flatten(_as_mapping(overrides))


def parse_changes(overrides: Overrides, current: Callable[[], Config]) -> Settings:
    """Parses the overrides for an existing run. They may set a weight, as in data.train.books.weight=3."""
    given = _as_mapping(overrides)
    keys = filter(None, map(WEIGHT_KEY.fullmatch, map(str, list(given))))
    weights = {key[1]: given.pop(key[0]) for key in keys}
    changes = flatten(given)
    if weights:
        changes["data.train"] = with_weights(with_changes(current(), changes).data.train, weights)
    return changes


def _as_mapping(overrides: Overrides) -> Settings:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    given: Settings = {}
    for override in [overrides] if isinstance(overrides, str) else overrides or []:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(
                f"{override} is not of the form dotted.key=value",
                "write a value as train.lr=1e-4, and a list as 'data.train=[a.txt,b.txt]'",
            )
        # A shell command and a template have brackets and quotes of their own.
        literal = key in ("notify.command", "data.template") and text != "null"
        given[key] = text if literal else parse_value(key, text)
    return given


def to_yaml(config: Config) -> str:
    return _dump(config.model_dump())


def to_settings_file(settings: Settings) -> str:
    """Unlike `to_yaml`, it has only these settings, and spells out their passwords and tokens."""
    whole = secrets.map_strings(settings, lambda x: x.reveal() if isinstance(x, secrets.Secret) else x)
    return _dump(nested(whole))


def _dump(settings: Mapping[str, Any]) -> str:
    readable = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    # Unescaped, a few rare line breaks read back as spaces. None of them is ASCII.
    reads_back = readable.isascii() or yaml.safe_load(readable) == settings
    return readable if reads_back else yaml.safe_dump(settings, sort_keys=False)


def parse_value(key: str, text: str) -> Any:
    if text in ("null", "~") or text.startswith(("[", "{", '"', "'")):
        check_limits(text, f"the value of {key}")
        try:
            return yaml.load(text, _TextLoader)
        except yaml.YAMLError:
            pass  # such as a file named [old].txt
    return text


def read_file(path: Path) -> Settings:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        if disk.is_unavailable(error):
            raise mount_unavailable(path, error) from None
        raise InputError(
            f"cannot read the settings file {path}: {error.strerror}",
            "give a YAML file, or only overrides such as model.name=… data.train=…",
        ) from None
    check_limits(content, str(path))
    try:
        return _parse_file(path, content)
    except InputError:
        if not (odd := _ODD_SPACE.search(text := content.decode("utf-8-sig", "replace"))):
            raise
        line, name = text.count("\n", 0, odd.end()) + 1, unicodedata.name(odd[1]).lower()
        raise InputError(
            f"{path}, line {line} has the character U+{ord(odd[1]):04X} ({name}), which is no space in YAML",
            "type a plain space in its place",
        ) from None


def _parse_file(path: Path, content: bytes) -> Settings:
    try:
        document = yaml.load(content, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}", "correct that line") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise InputError(f"{path} is not YAML in UTF-8", "save it as UTF-8") from None
    if not isinstance(document, dict | None):
        raise InputError(
            f"{path} holds no settings",
            "write `key: value` lines, or pass text as data.train=… or data.eval=…",
        )
    return flatten(document or {}, str(path))
