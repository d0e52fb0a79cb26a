"""Notices on resume if an upgraded library extracts other text from a run's documents."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

from lmstream import phrases
from lmstream.corpus.file_types import Format, format_of
from lmstream.corpus.plan import Plan, Span
from lmstream.corpus.reader import PieceReader
from lmstream.corpus.records import ReadOptions
from lmstream.corpus.storage import CorpusFile
from lmstream.documents.kinds import library_versions
from lmstream.errors import InputError
from lmstream.progress import no_progress

_FILES_JUDGED, _FILES_OF_A_KIND = 4096, 2
_MOST_BYTES = 1 << 20  # of a document, or from the start of an archive: more would delay the first step


def extraction_record(root: str, plan: Plan, has_languages: bool) -> dict[str, Any] | None:
    """The libraries' versions, and digests of a few documents' text. None if no library decides a text."""
    by_kind = defaultdict[Format, list[CorpusFile]](list)
    for file in plan.files[:: len(plan.files) // _FILES_JUDGED + 1] if plan.version >= 3 else ():
        if (fmt := format_of(file.name, plan.version)).may_hold_documents:
            by_kind[fmt].append(file)
    chosen = [
        file
        for fmt, files in by_kind.items()
        for file in [each for each in files if each.size <= _MOST_BYTES or not fmt.is_document][
            :_FILES_OF_A_KIND
        ]
    ]
    if not (by_kind or has_languages):
        return None
    versions = (library_versions() if by_kind else {}) | (_language_version() if has_languages else {})
    has_documents = any(fmt.is_document for fmt in by_kind)
    return {"versions": versions, "digests": _digests(root, chosen), "documents": has_documents}


def check_extraction(
    stored: Mapping[str, Any], root: str, files: Sequence[CorpusFile], remedy: str
) -> list[str]:
    """Raises InputError if a text has changed, or may have. Returns a warning if the samples have not."""
    now = library_versions() | _language_version()
    upgraded = {name: old for name, old in stored["versions"].items() if old != now.get(name)}
    if not (changed := [f"{name} was {old} and is {now.get(name)}" for name, old in upgraded.items()]):
        return []
    if upgraded.keys() & _language_version() or (stored["documents"] and not stored["digests"]):
        cause = "an upgrade may have changed this run's texts"
        raise InputError(cause, *changed, f"install those versions again, or {remedy}")
    digests = _digests(root, [file for file in files if file.name in stored["digests"]])
    if differing := [name for name, digest in digests.items() if digest != stored["digests"][name]]:
        raise InputError(
            f"an upgrade has changed the text of {phrases.one_line(phrases.listing(differing))}",
            *changed,
            f"install those versions again, or {remedy}",
        )
    checked = phrases.count(len(digests), "document")
    return [f"{'; '.join(changed)}; the {checked} that were compared read the same, but others may not"]


def _language_version() -> dict[str, str]:
    return {"py3langid": metadata.version("py3langid")}


def _digests(root: str, files: Sequence[CorpusFile]) -> dict[str, str]:
    reader, digests = PieceReader(root, ReadOptions(), _MOST_BYTES, no_progress), {}
    for file in files:
        outcomes: list[bytes] = []
        reader.extractor.on_outcome = outcomes.append
        reader.records((Span(file, 0, min(file.size, _MOST_BYTES)),))
        if outcomes:
            digests[file.name] = hashlib.sha256(b"".join(outcomes)).hexdigest()[:16]
    reader.extractor.close()
    return digests
