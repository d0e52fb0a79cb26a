"""Finds the secret parts of a URL, and replaces them by the word REDACTED."""

import re
from typing import NamedTuple

REDACTED = "REDACTED"

# A password may hold a slash, but digits followed by a slash are a port number.
_WITH_PASSWORD = r"[^/:?#\[]*:(?!\d+[/?#])[^@]*@(?:[^/?#]*@)?"
_HTTP = re.compile(rf"(https?:/+)({_WITH_PASSWORD}|[^/?#]*@)?([^?]*)(\?.*)?", re.IGNORECASE | re.DOTALL)
# Elsewhere a name alone is no token, and a question mark is no query.
_OTHER = re.compile(rf"(\w+://)({REDACTED}@|{_WITH_PASSWORD})(.*)()", re.DOTALL)
_URL_IN_TEXT = re.compile(r"""\b\w{1,16}:/(?:(?!,['"]?\w+://)\S)+(?<!['":,;)\]])""")
# Tokens have too many names to list, so a parameter is shown only if it is known to choose a file.
_PUBLIC_PARAMETER = re.compile(
    rf"|{REDACTED}\d*"
    r"|(id|file|filename|name|path|format|version|versionid|rev|revision|ref|split|download|export)=.*"
    r"|(?![^=]*(expir|pass|pin|key|token))[^=]*=(\d{1,3}|true|false)"
    r"|[^=]*=[\w%/.-]*\.(txt|md|jsonl?|[ct]sv|parquet|arrow|tar|tgz|zip|gz|zst|xz|bz2|pdf|html|docx|epub)",
    re.IGNORECASE,
)


class UrlParts(NamedTuple):
    """A URL, cut where its secrets begin and end. Joining the parts gives it back."""

    scheme: str  # with its slashes
    login: str  # with its @, or empty
    place: str
    query: str  # with its ?, or empty

    def __str__(self) -> str:
        return "".join(self)


def split_url(url: str) -> UrlParts:
    match = _HTTP.fullmatch(url) or _OTHER.fullmatch(url)
    return UrlParts(*match.groups("")) if match else UrlParts("", "", url, "")


def redact_url(url: str, number: int = 1) -> str:
    """Gives the same text after a password or token is renewed. `number` tells apart equal results."""
    parts = split_url(url)
    mark, shown = REDACTED + (str(number) if number > 1 else ""), list[str]()
    for parameter in parts.query[1:].split("&"):
        if _PUBLIC_PARAMETER.fullmatch(parameter):
            shown.append(parameter)
        elif mark not in shown:
            shown.append(mark)
    query = parts.query[:1] + "&".join(shown)
    return str(parts._replace(login=parts.login and f"{REDACTED}@", query=query))


def redact_text(text: str) -> str:
    """Redacts every URL in a message, such as one from a library."""
    return _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), text)
