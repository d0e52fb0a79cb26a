"""Takes out the secrets that earlier releases stored: in the settings, and in the names of remote files."""

import re
from collections.abc import Sequence
from typing import Any

from lmstream import secrets
from lmstream.redaction import redact_url

_NAME_WITH_QUERY = re.compile(r"^\S*\?[\w.-]+=\S*?(?=[,:]?(\s|$))")


def without_secrets(entries: Sequence[Any]) -> tuple[list[Any], list[secrets.Secret]]:
    """Returns a journal's entries as they would be written today, and the secrets that they showed."""
    cleaned, exposed = [], list[secrets.Secret]()
    for entry in entries:
        if isinstance(entry, dict) and isinstance(entry.get("settings"), dict):
            settings, found = secrets.protect(entry["settings"])
            exposed += found
            cleaned.append(entry | {"settings": secrets.map_strings(settings, str)} if found else entry)
        else:
            cleaned.append(with_redacted_names(entry, exposed))
    return cleaned, exposed


def with_redacted_names(stored: Any, exposed: Sequence[secrets.Secret]) -> Any:
    """Gives the files in a plan or a journal entry the names that a listing gives them today."""
    parts = [part for secret in exposed for part in secrets.hidden_parts(secret)]
    parts.sort(key=lambda part: -len(part[0]))  # one token may begin with another
    # A name began after the last slash, even if that was within a token.
    tails = {
        each.reveal().rpartition("/")[2]: each.rpartition("/")[2]
        for each in exposed
        if any(part[0] == "?" and "/" in part for part, _ in secrets.hidden_parts(each))
    }

    def rename(name: str) -> str:
        for part, redacted in parts:
            name = name.replace(part, redacted)
        return tails.get(name, name) if name else name

    return secrets.map_strings(stored, rename) if parts else stored


def with_redacted_messages(counts: Any) -> Any:
    """A checkpoint's counts hold messages about bad texts, each of which begins with a file's name."""

    def redact(name: re.Match[str]) -> str:
        scheme = "" if "://" in name[0] else "http://host/"
        return redact_url(scheme + name[0]).removeprefix(scheme)

    return secrets.map_strings(counts, lambda message: _NAME_WITH_QUERY.sub(redact, message))
