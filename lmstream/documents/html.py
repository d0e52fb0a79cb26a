"""The main text of a web page, through Resiliparse."""

import re
from typing import Any

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree

DOMNode = Any  # Resiliparse's type stubs lack its methods for selectors

# Where a page marks its main text: as HTML does, and as DocBook does.
_MAIN = ("main, [role=main]", "article", "body > .chapter, body > .preface, body > .appendix, body > .sect1")
# Navigation as HTML marks it, and as Sphinx, DocBook and MediaWiki do.
_NAVIGATION = (
    "nav, footer, aside:not([class*=footnote]):not(.topic):not(.sidebar):not(.citation), [hidden], .menu,"
    " [role=navigation], [role=search], [role=doc-toc], script, noscript, style, template, .backrefs,"
    " .headerlink, .toctree-wrapper, .contents.topic, .viewcode-link, .indextable, .modindextable,"
    " .contentstable, .genindex-jumpbox, .modindex-jumpbox, .navheader, .navfooter, .toc, #toc,"
    " .list-of-tables, .list-of-figures, .list-of-examples, .mw-editsection, .navbox, .breadcrumb,"
    " .breadcrumbs"
)
_MOSTLY_LINKS = 0.8  # of the letters of a page or a table; then it is an index, and has no text of its own
_STUB_LETTERS = 100  # what is left of an index is its title
# Resiliparse takes a bulleted list near the top of the tree for a menu, so the page is put deeper.
_WRAPPERS = 8
_BLANK_LINES = re.compile(r"\n[ \t\xa0]*\n(?:[ \t\xa0]*\n)*")
# In XHTML these may close themselves. An HTML parser would take the rest of the page for their content.
_SELF_CLOSED = re.compile(r"<(title|script|style|a|span|div|textarea|iframe)\b([^<>]*)/>")
_CODE_MARK = re.compile("[ \t]*\ufdd0(\\d+)\ufdd1")  # two noncharacters stand in for a piece of code


def html_texts(content: bytes) -> list[str]:
    """The reader has turned the page into UTF-8."""
    return [page_text(content.decode())]


def page_text(html: str, has_menus: bool = True) -> str:
    """Without `has_menus`, as in a book's chapter, all of the body is text."""
    tree = HTMLTree.parse(_SELF_CLOSED.sub(r"<\1\2></\1>", html.replace("\ufdd0", "")))
    if not (body := tree.body):
        return ""
    root: DOMNode = _main_part(body) if has_menus else body
    was_index = _is_mostly_links(root)
    tables = [each for each in root.query_selector_all("table") if _is_mostly_links(each)]
    node: DOMNode
    for node in reversed(tables):  # children before their parents
        node.decompose()
    for node in reversed(list(root.query_selector_all(_NAVIGATION if has_menus else "nav, script, style"))):
        node.decompose()
    if _is_mostly_links(root) or (was_index and _letters(root) < _STUB_LETTERS):
        return ""
    code = _set_code_aside(root)
    for node in root.query_selector_all("sup"):  # or 10³ would read as 103
        if re.fullmatch(r"[-−]?\w+", node.text) and node.prev and node.prev.text[-1:].isdigit():
            node.text = node.text if node.text in ("st", "nd", "rd", "th") else f"^{node.text}"
    guesses = has_menus and root is body  # only then must the library guess at what is a menu
    source = "<div>" * _WRAPPERS + (root.html if root is not body else re.sub("^<body[^>]*>", "", root.html))
    text: str = extract_plain_text(source, main_content=guesses, alt_texts=False, comments=False)
    return _CODE_MARK.sub(lambda mark: code[int(mark[1])], _BLANK_LINES.sub("\n\n", text).strip())


def _main_part(body: DOMNode) -> DOMNode:
    for selector in _MAIN:
        if len(found := body.query_selector_all(selector)) == 1:
            # A page may mark only a teaser as its article, or leave its main part for a script to fill.
            least = _letters(body) / 2 if found[0].tag == "article" else 0
            return found[0] if _letters(found[0]) > least else body
    return body


def _set_code_aside(root: DOMNode) -> list[str]:
    """Resiliparse would indent the first line of code within a list, and nothing else."""
    code: list[str] = []
    for node in reversed(list(root.query_selector_all("pre"))):
        if not node.query_selector("br, pre"):
            code.append(node.text.strip("\n").rstrip())
            node.text = f"\ufdd0{len(code) - 1}\ufdd1"
    return code


def _is_mostly_links(node: DOMNode) -> bool:
    return sum(map(_letters, node.query_selector_all("a[href]"))) > _MOSTLY_LINKS * _letters(node)


def _letters(node: DOMNode) -> int:
    return len("".join((node.text or "").split()))
