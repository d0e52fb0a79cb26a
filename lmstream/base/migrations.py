"""Turns what earlier releases stored into what today's code expects. No other module knows their forms.

The functions take and return plain values, so that every layer can call them.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, Protocol

from lmstream.base import secrets
from lmstream.base.redaction import redact_text, redact_url

# Settings.

RETIRED_SETTING = "data.version"  # it selected the reading rules of an earlier release
_LAST_DATA_VERSION = 3


def without_retired(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != RETIRED_SETTING}


def retirement_warning(settings: Mapping[str, Any]) -> str | None:
    """Says so if the settings ask for other reading rules than a new run had by default."""
    if str(asked := settings.get(RETIRED_SETTING, _LAST_DATA_VERSION)) == str(_LAST_DATA_VERSION):
        return None
    return f"{RETIRED_SETTING}={asked} has no effect, as every run reads by today's rules: leave it out"


def implied_settings(at_start: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a run has in effect resolved, if it began before these settings existed."""
    implied: dict[str, Any] = {"train.router_loss": None, "checkpoint.export": "last"}
    if at_start.get("task") in ("causal", "chat"):
        implied |= {"model.chats": False, "data.replay": 0.0}
    if at_start.get("lora.rank"):
        implied |= {"lora.base": "fp32", "lora.expert_rank": None}
    return {key: value for key, value in implied.items() if key not in at_start}


DEFAULTS_BEFORE_AUTO = {"train.lr": 5e-5, "train.batch_size": 8, "data.replay": 0}


def began_in_earlier_release(first_rules: str | None) -> bool:
    """Tells from the reading rules that a run's journal records at its start."""
    return first_rules is None


def taken_by_default(first_rules: str | None, last_given: Mapping[str, Any]) -> list[str]:
    """The settings that default to `auto` today, and had their old default in the last `train`."""
    if not began_in_earlier_release(first_rules):
        return []
    return [key for key, default in DEFAULTS_BEFORE_AUTO.items() if last_given[key] == default]


# One source's entry in plan.json. Earlier ones have a "data_version", or none, in place of these fields.

_DOCUMENT = re.compile(r"\.(x?html?|pdf|docx|xlsx|epub|fb2)(\.(gz|zstd?|xz|bz2))?$", re.IGNORECASE)
_CRAWL = re.compile(r"\.(warc|wet)(\.\w+)?$", re.IGNORECASE)
_NUMBERED = re.compile(r"\.(\d[\d_-]*(v\d+)?| [^./]*)(\.(gz|zstd?|xz|bz2))?$", re.IGNORECASE)


def left_out_of(planned: Mapping[str, Any]) -> Callable[[str], bool]:
    """Tells whether the listing that made the plan has left out a file of some name, or would have."""
    if "left_out" in planned or (version := _data_version(planned)) == _LAST_DATA_VERSION:
        return set(planned.get("left_out", ())).__contains__
    unknown = [_DOCUMENT, _CRAWL, *([_NUMBERED] if version == 1 else [])]
    return lambda name: any(pattern.search(name) for pattern in unknown)


def had_other_pieces(planned: Mapping[str, Any], pieces: int) -> bool:
    """Whether the plan had another number of pieces. A large document was once cut up like plain text."""
    if "pieces" in planned:
        return bool(planned["pieces"] != pieces)
    large = (name for name, size in planned["files"] if size > planned["piece_bytes"])
    return _data_version(planned) < _LAST_DATA_VERSION and any(map(_DOCUMENT.search, large))


def _data_version(planned: Mapping[str, Any]) -> int:
    return int(planned.get("data_version", _LAST_DATA_VERSION if "pieces" in planned else 1))


# Checkpoints.


def last_request(learner: Mapping[str, Any], batch_size: int) -> list[Any] | None:
    """The start and size of the last batch. If they are not stored, the reference batch may be that batch."""
    if stored := learner.get("last_request"):
        return list(stored)
    if not (reference := learner["health"].get("witness")):
        return None
    start, size, _ = reference
    (first_plan, first), (last_plan, last) = (
        (plan, sum(place[-1] for place in places)) for plan, places, _ in (start, learner["position"])
    )
    return [start, batch_size] if first_plan == last_plan and first + size == last else None


def optimizer_layout(stored: str | None, factored: bool) -> str:
    return stored or ("adafactor" if factored else "adam")


# The tokenizer of a run without a token sample.

_TEXT_PART = "_text"
_TOKENS_COMPARED = 200_000
_STRETCH = 512


class _Tokenizer(Protocol):
    def decode(self, ids: list[int], /) -> str: ...

    def plain_ids(self, text: str, /) -> Sequence[int]: ...


def whole_model_type(saved_type: str) -> str | None:
    """A model with a tower was saved under its text part's type, such as qwen3_5_text for qwen3_5."""
    return saved_type.removesuffix(_TEXT_PART) if saved_type.endswith(_TEXT_PART) else None


def base_model_name(journal_lines: Iterable[bytes]) -> str | None:
    """The last model.name that a run's journal records. Lines that cannot be read are passed over."""
    name = None
    for line in journal_lines:
        if b'"model.name"' in line:
            with suppress(ValueError, KeyError, TypeError):
                name = str(json.loads(line)["settings"]["model.name"])
    return name


def began_as_whole(tokens: list[int], part: _Tokenizer, whole: _Tokenizer, base_is_part: bool) -> bool:
    """Whether the run's evaluation `tokens` come from the whole model's tokenizer, not the text part's."""
    lead = _pairs_reproduced(tokens, whole) - _pairs_reproduced(tokens, part)
    # If the base is gone too, a tie goes to the whole model, as these families are published in that form.
    return lead > 0 if lead else not base_is_part


def _pairs_reproduced(tokens: list[int], tokenizer: _Tokenizer) -> int:
    """Decodes the tokens and encodes them again. Counts the pairs of neighbours that come back."""
    reproduced = 0
    for start in range(0, min(len(tokens), _TOKENS_COMPARED), _STRETCH):
        ids = tokens[start : start + _STRETCH]
        again = tokenizer.plain_ids(tokenizer.decode(ids))
        reproduced += len(set(pairwise(ids)) & set(pairwise(again)))
    return reproduced


# States of `lmstream.DataLoader`.

_LOADER_SETTINGS = (
    "seed data.replay data.replay_tokens data.text_field data.template data.exclude data.where data.language"
    " data.pair_field data.label_field data.labels data.overlap data.unanswerable data.chat_template"
    " data.isolate_texts data.split data.encoding data.block_size data.short_texts data.mask_rate"
    " data.version eval.blocks eval.retain"
)


def loader_settings(settings: Mapping[str, Any]) -> list[Any]:
    """The values that a released loader with these settings hashed into the identity of its states."""
    released = {**settings, RETIRED_SETTING: _LAST_DATA_VERSION}
    return [released[key] for key in _LOADER_SETTINGS.split()]


# Secrets, which earlier releases stored in the settings and in the names of remote files.

_NAME_WITH_QUERY = re.compile(r"(?:^|(?<=\n  ))\S*\?[\w.-]+=\S*?(?=[,:]?(\s|$))")


def todays_event(stored: Any, exposed: list[secrets.Secret]) -> Any:
    """Returns a journal's event as it would be written today. Adds any secret that it shows to `exposed`."""
    settings = stored.get("settings") if isinstance(stored, dict) else None
    if not isinstance(settings, dict):
        return with_redacted_names(stored, exposed) if exposed else stored
    if settings.keys().isdisjoint(secrets.SETTINGS):
        return stored
    protected, found = secrets.protect(settings)
    exposed += found
    return stored | {"settings": secrets.map_strings(protected, str)}


def with_redacted_names(stored: Any, exposed: Sequence[secrets.Secret]) -> Any:
    """Gives the files in a plan or a journal entry the names that a listing gives them today."""
    parts = secrets.all_hidden_parts(exposed)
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
    """Counts and statuses hold messages about bad texts, each of which begins with a file's name."""

    def redact(name: re.Match[str]) -> str:
        scheme = "" if "://" in name[0] else "http://host/"
        return redact_url(scheme + name[0]).removeprefix(scheme)

    return secrets.map_strings(counts, lambda message: _NAME_WITH_QUERY.sub(redact, redact_text(message)))
