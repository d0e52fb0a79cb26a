"""The passwords and tokens in settings: a type that cannot be printed, and a run's private file of them.

`dotted.build` makes each one a `Secret`, so all other code sees, shows and stores only redacted text.
A URL gets its secrets back from `reveal_url`, just before it is given to a storage library.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from lmstream.base import atomic
from lmstream.base.errors import InputError
from lmstream.base.redaction import REDACTED, redact_text, redact_url, split_url

SECRETS_FILE = "secrets.json"
COMMAND = "notify.command"  # any word of it may be a token, so all of it is a secret
_MIRROR = "checkpoint.remote"
_URL_SETTINGS = ("data.train", "data.eval", "eval.retain", _MIRROR, "model.name", "model.tokenizer")
SETTINGS = (*_URL_SETTINGS, COMMAND)
_WORD = re.compile(r"[\w.+%~-]{6,}")


class Secret(str):
    """Text with a secret in it. As a string it is the redacted text: only `reveal` gives the whole."""

    _whole: str

    def __new__(cls, redacted: str, whole: str) -> Self:
        secret = super().__new__(cls, redacted)
        secret._whole = whole
        return secret

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (str(self), self._whole)

    def reveal(self) -> str:
        return self._whole

    def redact_from(self, text: str) -> str:
        """Removes the hidden words from a text, such as the output of the command. Its program may show."""
        whole = self._whole.strip()
        hidden = re.sub(r"^[^\s=]+\s", "", whole) if self == REDACTED else whole
        for word in sorted(set(_WORD.findall(hidden)), key=len, reverse=True):
            text = text if word in self else text.replace(word, REDACTED)
        return redact_text(text)


# The logins of this process, by redacted URL. A file's URL is put together from parts, which are no Secrets.
_urls: dict[str, Secret] = {}


def use(secrets: Iterable[Secret], replace: bool = True) -> None:
    """Lets `reveal_url` find these."""
    _urls.update({each: each for each in secrets if each != REDACTED and (replace or each not in _urls)})


def in_use() -> list[Secret]:
    """What a new process must `use` to read the same URLs."""
    return list(_urls.values())


def reveal_url(url: str) -> str:
    """Returns a redacted URL, or that of a file below one, with its secrets."""
    parts = split_url(url)
    has_login, has_token = parts.login == f"{REDACTED}@", REDACTED in parts.query
    if not (has_login or has_token):
        return url
    if not (secret := _urls.get(url) or _nearest(url)):
        raise InputError(
            f"the password or token of {url} is not known here",
            f"it is kept only in the run's {SECRETS_FILE}, which only its owner can read, and no mirror has",
            "give the setting again with its whole URL, on the command line or in the settings file",
        )
    whole = split_url(secret.reveal())
    login = quote(whole.login, safe=":@%") if parts.scheme.startswith("http") else whole.login
    return str(parts._replace(login=login, query=whole.query if has_token else parts.query))


def redact_like(found: str, url: str) -> str:
    """Redacts a URL that a library has found by listing the redacted `url`."""
    shown, whole = split_url(url), split_url(reveal_url(url))
    found = found.replace(whole.scheme + whole.login, shown.scheme + shown.login, 1)
    return found.removesuffix(whole.query) + shown.query if found.endswith(whole.query) else found


def _nearest(url: str) -> Secret | None:
    """The folder or glob that the URL is in: the one on its host that begins most like it."""

    def access(text: str) -> tuple[str, ...]:
        scheme, login, place, query = split_url(text)
        return scheme, login, place.partition("/")[0], query if REDACTED in query else ""

    candidates = [each for each in in_use() if access(each) == access(url)]
    return max(candidates, key=lambda each: len(os.path.commonpath([each, url])), default=None)


def hidden_parts(secret: Secret) -> list[tuple[str, str]]:
    """The login and the query of a URL, each with its redacted form, if that differs."""
    whole, shown = split_url(secret.reveal()), split_url(secret)
    pairs = [(whole.login, shown.login), (whole.query, shown.query)]
    return [(part, redacted) for part, redacted in pairs if redacted and part != redacted]


def all_hidden_parts(secrets: Iterable[Secret]) -> list[tuple[str, str]]:
    """In the order in which to replace them: the longest first, as one token may begin with another."""
    parts = (part for secret in secrets for part in hidden_parts(secret))
    return sorted(parts, key=lambda part: -len(part[0]))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Changes every string in nested lists and mappings, keys too."""
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _strings_in(settings: Mapping[str, Any]) -> list[str]:
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    map_strings([settings.get(key) for key in SETTINGS], note)
    return found


def secrets_in(settings: Mapping[str, Any]) -> list[Secret]:
    return [each for each in _strings_in(settings) if isinstance(each, Secret)]


def protect(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[Secret]]:
    """Returns the settings with a Secret for each text that shows one, and those new Secrets."""
    taken = {each for each in _strings_in(settings) if REDACTED in each}
    made: list[Secret] = []
    numbers: dict[str, Iterator[int]] = {}

    def protect_url(url: str) -> str:
        if "://" in url and not url.partition("://")[0].isalnum() and redact_text(url) != url:
            # It would be taken for a path, and stored whole. YAML ends an unquoted item at a question mark.
            raise InputError(f"{url} is no URL, and no list of them", "put each URL of a list in quotes")
        if (redacted := redact_url(url)) == url:
            return url
        if redacted != redact_url(url, 2):  # the token may be all that tells two files apart
            numbered = (redact_url(url, number) for number in numbers.setdefault(redacted, count(1)))
            redacted = next(each for each in numbered if each not in taken)
        taken.add(redacted)
        made.append(Secret(redacted, url))
        return made[-1]

    protected = dict(settings)
    if type(mirror := settings.get(_MIRROR)) is str and split_url(mirror).scheme:
        protected[_MIRROR] = mirror.rstrip("/")  # as its parser will
    for key in filter(settings.__contains__, _URL_SETTINGS):
        protected[key] = map_strings(protected[key], protect_url)
    if isinstance(command := settings.get(COMMAND), str) and command not in ("", REDACTED):
        made.append(Secret(REDACTED, command))
        protected[COMMAND] = made[-1]
    return protected, made


def with_secrets(settings: Mapping[str, Any], secrets: Iterable[Secret]) -> dict[str, Any]:
    """Returns the settings with each redacted text replaced by its Secret, if that is among `secrets`."""
    known: dict[str, str] = {each: each for each in secrets}
    return {
        key: map_strings(value, lambda text: known.get(text, text)) if key in SETTINGS else value
        for key, value in settings.items()
    }


@dataclass
class SecretsFile:
    """A run's secrets, by their redacted texts. Only the file's owner can read it."""

    path: Path
    current: dict[str, str] = field(default_factory=dict)
    given: dict[str, str] = field(default_factory=dict)  # to the last `train`, as run.json is for the rest
    is_denied: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        """A file that cannot be read has no secrets, and whatever needs one then asks for it."""
        try:
            document = json.loads(path.read_bytes())
            return cls(path, dict(document["current"]), dict(document["given"]))
        except PermissionError:
            return cls(path, is_denied=True)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return cls(path)

    @property
    def secrets(self) -> list[Secret]:
        return [Secret(*each) for each in self.current.items()]

    @property
    def command(self) -> Secret | None:
        return next((each for each in self.secrets if each == REDACTED), None)

    def add(self, secrets: Iterable[Secret]) -> None:
        self.current |= {str(each): each.reveal() for each in secrets}

    def add_given(self, secrets: Iterable[Secret]) -> None:
        """Repeating a `train` command changes nothing, so it does not undo a later `set` or `resume`."""
        new = [each for each in secrets if self.given.get(each) != each.reveal()]
        self.given |= {str(each): each.reveal() for each in new}
        self.add(new)

    def write(self) -> bool:
        """Returns whether that changed the file."""
        stored = self.read(self.path)
        if (stored.current, stored.given) == (self.current, self.given):
            return False
        if stored.is_denied:
            raise InputError(f"{self.path} belongs to another user", "run this as that user")
        with atomic.new_file(self.path) as temporary:
            temporary.touch(0o600)
            temporary.write_text(json.dumps({"current": self.current, "given": self.given}, indent=2) + "\n")
            if os.geteuid() == 0:  # under sudo, the run's own user must still be able to read it
                with suppress(OSError):
                    os.chown(temporary, self.path.parent.stat().st_uid, -1)
        return True
