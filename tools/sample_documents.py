"""The same paragraphs as each kind of document that lmstream reads."""

import html
import io
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import docx
import openpyxl
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from tools.samples import zip_of

Paragraphs = Sequence[str]
_LINES_A_PAGE, _PAGE = 40, "/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"
_CONTAINER = '<container><rootfiles><rootfile full-path="in/book.opf"/></rootfiles></container>'

# A few sentences in each script, by the language's code.
SENTENCES = {
    "en": "The ferry does not sail in winter, so the café’s fishermen (about 40) wait for the first thaw.",
    "ru": "Паром не ходит зимой, и рыбаки (их около 40) ждут весны, чтобы снова выйти в открытое море.",
    "ar": "السلام عليكم، لا تبحر السفينة (وفيها 40 صيادا) إلى الإسكندرية قبل عام 2024 لأن نظام GPS لا يعمل.",
    "he": "המעבורת לא מפליגה בחורף, והדייגים (בערך 40 איש) מחכים לאביב עם מכשיר GPS חדש.",
    "hi": "सर्दियों में नाव नहीं चलती, इसलिए किनारे के 40 मछुआरे प्रतिदिन वसंत की प्रतीक्षा करते हैं।",
    "th": "เรือข้ามฟากไม่แล่นในฤดูหนาวชาวประมงจึงต้องรอให้น้ำแข็งละลายก่อนที่จะออกทะเลอีกครั้ง",
    "zh": "渡轮冬天不开，所以渔民们只好等到春天冰雪融化以后，再一起出海捕鱼。",
    "ja": "冬の間は船が出ないので、漁師たちは春になって氷が解けるのを港で待っています。",
}


class Run(NamedTuple):
    """Glyphs that a PDF draws from left to right, each as the text that it stands for."""

    x: float
    y: float
    glyphs: Sequence[str]
    size: float = 10
    actual_text: str = ""


def page(paragraphs: Paragraphs) -> bytes:
    menu = '<div class="menu"><ul><li><a href="/">Home</a></li><li><a href="/b">About</a></li></ul></div>'
    head = '<head><meta charset="utf-8"><title>Site</title><script>var a = "<p>no</p>";</script></head>'
    return f"<html>{head}<body>{menu}{_tagged(paragraphs)}<footer>Imprint</footer></body></html>".encode()


def word(paragraphs: Paragraphs) -> bytes:
    document, stream = docx.Document(), io.BytesIO()
    document.sections[0].header.paragraphs[0].text = "A running header"
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    document.save(stream)
    return stream.getvalue()


def word_of(body: str, footnotes: str = "") -> bytes:
    """A document from the XML of its body and of its footnotes."""
    names = nsdecls("w", "m") + ' xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
    document, stream = docx.Document(), io.BytesIO()
    document.element.body[:0] = list(parse_xml(f"<w:body {names}>{body}</w:body>"))
    if footnotes:
        notes = f"<w:footnotes {names}>{footnotes}</w:footnotes>".encode()
        part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, notes, document.part.package)
        document.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    document.save(stream)
    return stream.getvalue()


def epub(paragraphs: Paragraphs, encoding: str = "utf-8") -> bytes:
    """Its two chapters are stored in the other order than they are read in."""
    chapters = {"b": _tagged(paragraphs[:1]), "a": _tagged(paragraphs[1:]), "nav": "<p>Contents</p>"}
    items = "".join(
        f'<item id="{name}" href="{name}.xhtml" media-type="application/xhtml+xml" properties="{name}"/>'
        for name in chapters
    )
    spine = "".join(f'<itemref idref="{name}"/>' for name in chapters)
    package = f'<package xmlns="urn:opf"><manifest>{items}</manifest><spine>{spine}</spine></package>'
    start = f'<?xml version="1.0" encoding="{encoding}"?><html><head><title/></head>'
    members = {
        f"in/{name}.xhtml": f"{start}<body>{body}</body></html>" for name, body in sorted(chapters.items())
    }
    members |= {"META-INF/container.xml": _CONTAINER, "in/book.opf": package}
    return zip_of({name: text.encode(encoding) for name, text in members.items()})


def fiction_book(paragraphs: Paragraphs) -> bytes:
    start = '<?xml version="1.0" encoding="windows-1251"?><FictionBook xmlns="urn:fictionbook">'
    about = "<description><annotation><p>A blurb</p></annotation></description>"
    body = f"<body><section>{_tagged(paragraphs)}</section></body>"
    book = f"{start}{about}{body}<binary>AAAA</binary></FictionBook>"
    return book.encode("cp1251", "xmlcharrefreplace")


def pdf(paragraphs: Paragraphs, encrypted: bool = False) -> bytes:
    """Wrapped lines in Courier, with a running header and page numbers if there are three pages or more."""
    lines = [
        line
        for each in paragraphs
        for part in [*each.splitlines(), ""]
        for line in textwrap.wrap(part, 70) or [""]
    ]
    pages = [lines[first : first + _LINES_A_PAGE] for first in range(0, len(lines), _LINES_A_PAGE)] or [[]]
    streams = []
    for number, own in enumerate(pages, 1):
        placed = [
            (72 + 6 * (len(line) - len(line.lstrip())), 720 - 12 * row, line.lstrip())
            for row, line in enumerate(own)
        ]
        placed = (
            [(72, 760, "A running header"), *placed, (300, 40, str(number))] if len(pages) > 2 else placed
        )
        streams.append(
            "".join(
                f"BT /F 10 Tf {x} {y} Td <{text.encode('cp1252').hex()}> Tj ET\n"
                for x, y, text in placed
                if text
            )
        )
    return _pdf_file(streams, "", encrypted)


def drawn_pdf(runs: Sequence[Run]) -> bytes:
    """One page of glyphs that are 0.6 of their size wide, in any script."""
    codes = {glyph: 0 for run in runs for glyph in run.glyphs if glyph != " "}
    codes = {" ": 32} | dict(zip(codes, [*range(48, 127), *range(161, 256)], strict=False))
    stream = ""
    for run in runs:
        encoded = bytes(codes[glyph] for glyph in run.glyphs)
        shown = f"BT /F {run.size} Tf {run.x} {run.y} Td <{encoded.hex()}> Tj ET"
        span = f"/Span<</ActualText<FEFF{run.actual_text.encode('utf-16-be').hex()}>>> BDC {shown} EMC"
        stream += f"{span if run.actual_text else shown}\n"
    pairs = "".join(f"<{code:02x}> <{glyph.encode('utf-16-be').hex()}>\n" for glyph, code in codes.items())
    return _pdf_file([stream], f"{len(codes)} beginbfchar\n{pairs}endbfchar", encrypted=False)


def _pdf_file(streams: Sequence[str], to_unicode: str, encrypted: bool) -> bytes:
    pages = " ".join(f"{6 + 2 * number} 0 R" for number in range(len(streams)))
    meanings = f"/ToUnicode {5 + 2 * len(streams)} 0 R" if to_unicode else ""
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Count {len(streams)}/Kids[{pages}]>>",
        f"<</Type/Font/Subtype/Type1/BaseFont/Courier/Encoding/WinAnsiEncoding{meanings}>>",
        f"<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>",
    ]
    for stream in streams:
        objects.append(f"<</Length {len(stream)}>>stream\n{stream}\nendstream")
        objects.append(f"<</Type/Page/Parent 2 0 R/Contents {len(objects)} 0 R{_PAGE}>>")
    if to_unicode:
        objects.append(f"<</Length {len(to_unicode)}>>stream\n{to_unicode}\nendstream")
    file, index = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        file, index = f"{file}{number} 0 obj\n{each}\nendobj\n", f"{index}{len(file):010d} 00000 n \n"
    trailer = f"trailer<</Size {len(objects) + 1}/Root 1 0 R{'/Encrypt 4 0 R/ID[<00><00>]' * encrypted}>>"
    return f"{file}{index}{trailer}\nstartxref\n{len(file)}\n%%EOF\n".encode()


def web_archive(records: Sequence[tuple[str, str, bytes]]) -> bytes:
    """Takes each record's type, its content's type, and its content."""
    return b"".join(
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: http://example.org/{number}\r\n".encode()
        + f"Content-Type: {media}\r\nContent-Length: {len(content)}\r\n\r\n".encode()
        + content
        + b"\r\n\r\n"
        for number, (kind, media, content) in enumerate(records)
    )


def response(body: bytes, media: str = "text/html", status: str = "200 OK") -> tuple[str, str, bytes]:
    head = f"HTTP/1.1 {status}\r\nContent-Type: {media}\r\n\r\n".encode()
    return "response", "application/http; msgtype=response", head + body


def workbook(*sheets: Sequence[Sequence[object]]) -> bytes:
    book, stream = openpyxl.Workbook(write_only=True), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


def _tagged(paragraphs: Paragraphs) -> str:
    return "".join(f"<p>{html.escape(each)}</p>" for each in paragraphs)


WRITERS: dict[str, Callable[[Paragraphs], bytes]] = {
    "a.txt": lambda paragraphs: "\n\n".join(paragraphs).encode(),
    "a.HTML": page,
    "a.docx": word,
    "a.epub": epub,
    "a.fb2": fiction_book,
    "a.pdf": pdf,
    "a.warc": lambda paragraphs: web_archive([response(page(paragraphs))]),
    "a.warc.wet": lambda paragraphs: web_archive(
        [("conversion", "text/plain", "\n\n".join(paragraphs).encode())]
    ),
}
