"""The kinds of document, the reasons why one may give no text, and the limits on extraction."""

from functools import cache
from typing import NamedTuple

from lmstream.base.imports import installed_version, source_digest

# Each kind's function, from a file's bytes to an `Extraction`.
EXTRACTORS = {
    "html": "lmstream.data.documents.html:html_texts",
    "pdf": "lmstream.data.documents.pdf:pdf_texts",
    "docx": "lmstream.data.documents.office:docx_texts",
    "xlsx": "lmstream.data.documents.office:xlsx_sheets",
    "epub": "lmstream.data.documents.ebooks:epub_texts",
    "fb2": "lmstream.data.documents.ebooks:fb2_texts",
}
_LIBRARIES = ("resiliparse", "fastwarc", "pypdfium2", "python-docx", "openpyxl", "lxml", "w3lib")

MAX_BYTES = 256 << 20  # of one file, and of its text
MAX_MEMORY = 4 << 30
MAX_SECONDS = 120.0  # of processor time

# These strings are stored in shards, so they must not change.
SCANNED, ENCRYPTED = "in a scanned document", "in an encrypted document"
BROKEN, TOO_LARGE = "in a broken document", "in a document over a limit"
REASONS = (SCANNED, ENCRYPTED, BROKEN, TOO_LARGE)


class Extraction(NamedTuple):
    """What a document gives: one text, or each sheet of a workbook as CSV."""

    texts: list[str]
    left_out: int = 0  # the characters of its menus, running headers and the like, without spaces


def count_characters(text: str) -> int:
    return len("".join(text.split()))


class UnreadableDocumentError(Exception):
    """A document gives no text. Its arguments are one of the `REASONS`, and what the user can do."""


@cache
def library_versions() -> dict[str, str]:
    return {"lmstream's extraction": source_digest("data/documents")[:16]} | {
        name: installed_version(name) for name in _LIBRARIES
    }
