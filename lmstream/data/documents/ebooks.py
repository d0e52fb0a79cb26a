"""EPUB and FB2 books, through lxml."""

import io
import posixpath
import re
import zipfile
from html import unescape
from typing import Any
from urllib.parse import unquote

from lxml import etree

from lmstream.data.documents.formulas import superscript
from lmstream.data.documents.html import page_text
from lmstream.data.documents.kinds import ENCRYPTED, Extraction, UnreadableDocumentError, count_characters
from lmstream.data.documents.web_encoding import decode_page

_ENCRYPTION = "META-INF/encryption.xml"
_STRAY_AMPERSAND = re.compile(rb"&[a-zA-Z]\w*;|&(?![#\0])")


def epub_texts(content: bytes) -> Extraction:
    book = zipfile.ZipFile(io.BytesIO(content))
    package_path = _parse(book.read("META-INF/container.xml")).find(".//{*}rootfile").get("full-path")
    package = _parse(book.read(package_path))
    items = {item.get("id"): item for item in package.iterfind(".//{*}item")}
    # The file also lists fonts that are only obfuscated.
    locked = _parse(book.read(_ENCRYPTION)).xpath("//@URI") if _ENCRYPTION in book.namelist() else []
    chapters = []
    left_out = 0
    for item in (items[each.get("idref")] for each in package.iterfind(".//{*}itemref")):
        path = posixpath.normpath(posixpath.join(posixpath.dirname(package_path), unquote(item.get("href"))))
        if path in map(unquote, locked):
            raise UnreadableDocumentError(ENCRYPTED, "it is locked by DRM; get a copy without")
        if "html" in item.get("media-type", ""):
            if (html := decode_page(book.read(path))) is None:
                raise ValueError(f"{path} is not UTF-8, and names no other encoding")
            chapter = page_text(html, has_menus=False)
            left_out += chapter.left_out
            if "nav" in item.get("properties", "").split():
                left_out += count_characters(chapter.texts[0])
            else:
                chapters += chapter.texts
    return Extraction(["\n\n".join(filter(None, chapters))], left_out)


def fb2_texts(content: bytes) -> Extraction:
    # Many books have HTML's entities, or a bare &, which XML does not allow.
    content = _STRAY_AMPERSAND.sub(_as_xml, content)
    if not (bodies := _parse(content).findall("{*}body")):
        raise ValueError("it has no body")
    shown = sum(count_characters("".join(body.itertext())) for body in bodies)
    for raised in (each for body in bodies for each in body.iter("{*}sup") if each.text):
        raised.text = superscript(raised.text)
    paragraphs = []
    for element in (
        each
        for body in bodies
        for each in body.iter("{*}p", "{*}subtitle", "{*}text-author", "{*}stanza", "{*}tr")
    ):
        tag = etree.QName(element).localname
        if next(element.iterancestors("{*}stanza", "{*}tr"), None) is None:
            parts = {"stanza": "\n", "tr": "\t"}.get(tag)
            paragraphs.append(
                parts.join(map(_words, element.iterchildren("*"))) if parts else _words(element)
            )
    text = "\n\n".join(filter(None, paragraphs))
    return Extraction([text], max(0, shown - count_characters(text)))


def _as_xml(found: re.Match[bytes]) -> bytes:
    return b"".join(b"&#%d;" % ord(each) for each in unescape(found[0].decode()))


def _words(element: Any) -> str:
    return " ".join("".join(element.itertext()).split())


def _parse(content: bytes) -> Any:
    """Entities stay unresolved, so a book cannot pull in other files. `huge_tree` allows for pictures."""
    return etree.fromstring(content, etree.XMLParser(resolve_entities=False, huge_tree=True))
