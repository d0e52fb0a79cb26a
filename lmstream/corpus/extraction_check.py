"""Notices on resume if an upgraded library extracts other text from a run's documents."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lmstream import phrases
from lmstream.corpus.file_types import format_of
from lmstream.corpus.plan import Plan, Span
from lmstream.corpus.reader import PieceReader
from lmstream.corpus.records import ReadOptions
from lmstream.corpus.storage import CorpusFile
from lmstream.documents.kinds import library_versions
from lmstream.errors import InputError
from lmstream.progress import no_progress

_FILES_JUDGED, _FILES_OF_A_KIND = 4096, 2
_MOST_BYTES = 1 << 20  # of a document, or from the start of an archive: more would delay the first step


def extraction_record(root: str, plan: Plan) -> dict[str, Any] | None:
    """The libraries' versions, and digests of a few documents' text. None for a corpus without documents."""
    chosen, taken, has_documents = [], Counter[str](), False
    for file in plan.files[:: len(plan.files) // _FILES_JUDGED + 1]:
        fmt = format_of(file.name, plan.version)
        has_documents |= fmt.is_document
        is_cheap = file.size <= _MOST_BYTES or not fmt.is_document
        if plan.version >= 3 and fmt.may_hold_documents and is_cheap and taken[fmt.kind] < _FILES_OF_A_KIND:
            taken[fmt.kind] += 1
            chosen.append(file)
    digests = _digests(root, chosen)
    return {"versions": library_versions(), "digests": digests} if digests or has_documents else None


def check_extraction(
    stored: Mapping[str, Any], root: str, files: Sequence[CorpusFile], remedy: str
) -> list[str]:
    """Raises InputError if a sampled text has changed. Returns a warning if only the libraries have."""
    now = library_versions()
    if not (
        changed := [
            f"{name} was {old} and is {now.get(name)}"
            for name, old in stored["versions"].items()
            if old != now.get(name)
        ]
    ):
        return []
    digests = _digests(root, [file for file in files if file.name in stored["digests"]])
    if differing := [name for name, digest in digests.items() if digest != stored["digests"][name]]:
        raise InputError(
            f"an upgrade has changed the text of {phrases.one_line(phrases.listing(differing))}",
            *changed,
            f"install those versions again, or {remedy}",
        )
    checked = phrases.count(len(digests), "document")
    return [f"{'; '.join(changed)}; the {checked} that were compared read the same, but others may not"]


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
