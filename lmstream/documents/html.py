"""The main text of a web page, through Resiliparse."""

import re

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import bytes_to_str, detect_encoding
from resiliparse.parse.html import DOMNode, HTMLTree

_MAIN = ("main, [role=main]", "article")
# Navigation as HTML marks it, and as Sphinx, DocBook and MediaWiki do.
_NAVIGATION = (
    "nav, [role=navigation], [role=search], [role=doc-toc], [role=doc-backlink], script, style, template,"
    " .headerlink, .toctree-wrapper, .contents.topic, .viewcode-link, .indextable, .modindextable,"
    " .genindex-jumpbox, .modindex-jumpbox, .navheader, .navfooter, .toc, #toc, .list-of-tables,"
    " .list-of-figures, .list-of-examples, .mw-editsection, .navbox, .breadcrumb, .breadcrumbs"
)
_MOSTLY_LINKS = 0.8  # of a page's letters; then it is an index, and has no text of its own
# Resiliparse takes a bulleted list near the top of the tree for a menu, so the page is put deeper.
_WRAPPERS = 8
_BLANK_LINES = re.compile(r"\n[ \t\xa0]*\n(?:[ \t\xa0]*\n)*")


def html_texts(content: bytes) -> list[str]:
    return [page_text(decoded(content))]


def decoded(content: bytes) -> str:
    text: str = bytes_to_str(content, detect_encoding(content, from_html_meta=True) or "utf-8")
    return text


def page_text(html: str, has_menus: bool = True) -> str:
    """Without `has_menus`, as in a book's chapter, all of the body is text."""
    tree = HTMLTree.parse(html)
    if not (body := tree.body):
        return ""
    marked = next((found[0] for each in _MAIN if len(found := body.query_selector_all(each)) == 1), None)
    # A page may mark only a teaser as its article.
    root = (
        marked
        if marked and has_menus and (marked.tag != "article" or 2 * _letters(marked) > _letters(body))
        else body
    )
    for node in reversed(list(root.query_selector_all(_NAVIGATION))):  # children before their parents
        node.decompose()
    if sum(map(_letters, root.query_selector_all("a[href]"))) > _MOSTLY_LINKS * _letters(root):
        return ""
    guesses = has_menus and root is body  # only then must the library guess at what is a menu
    source = "<div>" * _WRAPPERS + (root.html if root is not body else re.sub("^<body[^>]*>", "", root.html))
    text: str = extract_plain_text(source, main_content=guesses, alt_texts=False, comments=False)
    return _BLANK_LINES.sub("\n\n", text).strip()


def _letters(node: DOMNode) -> int:
    return len("".join((node.text or "").split()))
