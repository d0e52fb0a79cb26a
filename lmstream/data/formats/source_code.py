"""Tells from the start of a source file whether it is generated, minified or holds a private key."""

import re
from dataclasses import replace

from lmstream.base.key_scan import PRIVATE_KEY
from lmstream.data.formats.decoding import HEAD_BYTES, Codec
from lmstream.data.texts.records import BadFileError, BadText, ReadOptions, Reason, Record

_HEADER_LINES, _HEADER_CHARS = 40, 4000
_COMMENT = re.compile(r"""\s*(#|//|/\*|\*|<!--|--|;|%|!|\(\*|\{-|"{3}|'|@?rem\b|dnl\b)""", re.IGNORECASE)
_BLOCK_COMMENT = re.compile(r'\s*(?:/\*.*?\*/|""".*?"""|<!--.*?-->)', re.DOTALL)
_PROLOGUE = re.compile(r"\s*(<\?|$)")
# A generator's own source says "generated" too, but not of itself.
_GENERATED = re.compile(
    r"@generated\b|<auto-?generated"
    r"|\bthis (source |header )?(file|code|module|header) (is|was|has been)"
    r" (\w+ly |auto-?|machine[- ])?generated"
    r"|^[^\w\n]*(code |file )?auto(matically)?[- ]?generated( file| code)?(\W*$| by | from | with |\W+do not)"
    r"|^[^\w\n]*(code |file )?generated (automatically )?by (the protocol|gnu |cython|django|protoc)"
    r"|generated\b.{0,200}\bdo not (edit|modify)|\bdo not (edit|modify)\b.{0,200}generated",
    re.IGNORECASE | re.MULTILINE,
)
_LONG_LINE = 1000  # characters; a file that is mostly such lines is minified
_WITH_LONG_LINES = (".mdx", ".adoc")  # prose, with a paragraph on each line


def check_source_file(name: str, start: bytes, codec: Codec, options: ReadOptions) -> None:
    """Raises BadFileError if the file is to be left out. Each of its pieces finds the same."""
    if options.parser:
        raise BadFileError(Reason.BINARY, "it is source code, and this task needs records with fields")
    head = next(codec.decode([start[:HEAD_BYTES]]))
    if _GENERATED.search(_header(head[:_HEADER_CHARS])):
        raise BadFileError(Reason.GENERATED, "its header says that it is generated")
    in_long_lines = sum(length for length in map(len, head.split("\n")) if length > _LONG_LINE)
    if 2 * in_long_lines > len(head) and not name.lower().endswith(_WITH_LONG_LINES):
        raise BadFileError(Reason.MINIFIED, f"most of it is in lines of over {_LONG_LINE:,} characters")
    if PRIVATE_KEY.search(head):
        raise BadFileError(Reason.PRIVATE_KEY, "it holds a private key")


def forgiving_encoding(record: Record) -> Record:
    """Old repositories have a few files in a code page. That must not stop a run."""
    if isinstance(record, BadText) and record.reason == Reason.UNDECODABLE:
        return replace(record, reason=Reason.CODE_PAGE)
    return record


def _header(text: str) -> str:
    """The comments before the first line of code."""
    end = 0
    for _ in range(_HEADER_LINES):
        line = text[end:].partition("\n")[0]
        if block := _BLOCK_COMMENT.match(text, end):
            end = block.end()
        elif _COMMENT.match(line) or _PROLOGUE.match(line):
            end += len(line) + 1
        else:
            break
    return text[:end]
