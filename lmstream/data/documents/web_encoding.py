"""Decodes a web page or a book's chapter by the browsers' rules, through w3lib."""

from contextlib import suppress

from lmstream.data.documents.kinds import BROKEN, UnreadableDocumentError


def decode_page(content: bytes, charset: str | None = None) -> str | None:
    """`charset` is what a server said. Returns None if nothing names an encoding, and it is not UTF-8."""
    # A page that was saved again as UTF-8 often keeps its old tag. UTF-16 and ISO-2022-JP only look like it.
    if b"\0" not in content and b"\x1b" not in content:
        with suppress(UnicodeDecodeError):
            return content.decode("utf-8-sig")
    from w3lib.encoding import html_body_declared_encoding, html_to_unicode, read_bom, resolve_encoding

    if not (read_bom(content)[0] or resolve_encoding(charset or "") or html_body_declared_encoding(content)):
        return None
    encoding, text = html_to_unicode(f"charset={charset}" if charset else None, content)
    if "\ufffd" in text:
        raise UnreadableDocumentError(BROKEN, f"some bytes are not {encoding}, as it says; save it again")
    return text
