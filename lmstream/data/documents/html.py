"""The main text of a web page, through Resiliparse."""

import re

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree

from lmstream.data.documents.formulas import DOMNode, mathml_text, subscript, superscript
from lmstream.data.documents.kinds import TOO_LARGE, Extraction, UnreadableDocumentError, count_characters

# Where a page marks its main text: as HTML does, and as DocBook does.
_MAIN = ("main, [role=main]", "article", "body > .chapter, body > .preface, body > .appendix, body > .sect1")
# Navigation as HTML marks it, and as Sphinx, DocBook and MediaWiki do.
_NAVIGATION = (
    "nav, footer, aside:not([class*=footnote]):not(.topic):not(.sidebar):not(.citation), .menu,"
    " [role=navigation], [role=search], [role=doc-toc], .backrefs,"
    " .headerlink, .toctree-wrapper, .contents.topic, .viewcode-link, .indextable, .modindextable,"
    " .contentstable, .genindex-jumpbox, .modindex-jumpbox, .navheader, .navfooter, .toc, #toc,"
    " .list-of-tables, .list-of-figures, .list-of-examples, .mw-editsection, .navbox, .breadcrumb,"
    " .breadcrumbs"
)
_NOT_SHOWN = "script, noscript, style, template"
# What a reader does not take for a part of the sentence: hidden words, icons, and the readings above a word.
_ASIDES = (
    "[hidden]:not([hidden=until-found]), .sr-only, .visually-hidden, .screen-reader-text, span.hidden,"
    ' span[style*="display:none"], span[style*="display: none"], .material-icons, i[aria-hidden=true],'
    " rt, rp, rtc"
)
# KaTeX, MathJax and MediaWiki hold each formula twice: as MathML or TeX, and as it is drawn.
_FORMULA_FRAMES = ".katex, mjx-container, .MathJax, .MathJax_CHTML, .MathJax_SVG, .mwe-math-element"
_MOST_DEPTH = 2048  # the time grows with its square; browsers nest no deeper than 512
_LEAST_GUESSED = 0.2  # of the letters outside links; with less, the guess took the text itself for a menu
_MOSTLY_LINKS = 0.8  # of the letters of a page or a table; then it is an index, and has no text of its own
_STUB_LETTERS = 100  # what is left of an index is its title
# Resiliparse takes a bulleted list near the top of the tree for a menu, so the page is put deeper.
_WRAPPERS = 8
_BLANK_LINES = re.compile(r"\n[ \t\xa0]*\n(?:[ \t\xa0]*\n)*")
# In XHTML these may close themselves. An HTML parser would take the rest of the page for their content.
_SELF_CLOSED = re.compile(r"<(title|script|style|a|span|div|textarea|iframe)\b([^<>]*)/>")
_CODE_MARK = re.compile("[ \t]*\ufdd0(\\d+)\ufdd1")  # two noncharacters stand in for a piece of code
# Resiliparse drops some inline elements from the middle of a sentence, so it gets their text without them.
_INLINE = re.compile(
    r"<(?:!--.*?--|/?(?:abbr|b|bdi|bdo|big|cite|code|data|dfn|em|font|i|ins|kbd|label|mark|nobr|rb|ruby|s|samp"
    r"|small|span|strong|sub|sup|time|tt|u|var)(?: [^>]*)?)>",
    re.DOTALL,
)
_LINK_IN_SENTENCE = re.compile(
    r"<a(?:(?<=[^\W\d]<a)|(?<=[^\W\d] <a)) [^>]*>([^<]*)</a>|<a [^>]*>([^<]*)</a>(?=[^<&\w]{0,3}[^\W\d])"
)
# It drops figures with their tables and code, and runs the other two into the next line.
_OTHER_BLOCKS = re.compile(r"<(/?)(?:figure|figcaption|summary|legend)\b")
_PARAGRAPH_IN_CELL = re.compile(
    r"(<t[dh]\b[^>]*>)\s*<p\b[^>]*>([^<]*)</p>\s*(?=</t[dh]>)"
)  # would end its row
# It drops an empty cell, and takes a text of three bytes, such as 不, for an icon. Padding keeps both.
_NEEDS_PADDING = re.compile(r">\s*[^\s<]?[^\x00-\xa0¶\ue000-\uf8ff](?=\s*<)|<t[dh]\b[^>]*>(?=\s*</t[dh]>)")
_PADDING = "\ufdd2"


def html_texts(content: bytes) -> Extraction:
    """The reader has turned the page into UTF-8."""
    return page_text(content.decode())


def page_text(html: str, has_menus: bool = True) -> Extraction:
    """Without `has_menus`, as in a book's chapter, all of the body is text."""
    tree = HTMLTree.parse(_SELF_CLOSED.sub(r"<\1\2></\1>", html.replace("\ufdd0", "")))
    if not (body := tree.body):
        return Extraction([""])
    if html.count("<") > _MOST_DEPTH:
        _check_depth(body)
    _write_formulas(body)
    _remove(body, _NOT_SHOWN)
    shown = _letters(body)
    text = _main_text(body, has_menus)
    return Extraction([text], max(0, shown - count_characters(text) + text.count("• ")))


def _check_depth(body: DOMNode) -> None:
    if body.query_selector(">".join("*" * _MOST_DEPTH)) is not None:
        advice = f"its tags are nested over {_MOST_DEPTH:,} deep; close them, or save it from a browser"
        raise UnreadableDocumentError(TOO_LARGE, advice)


def _write_formulas(body: DOMNode) -> None:
    """Replaces each formula by its TeX."""
    for script in _select(body, 'script[type^="math/tex"]'):
        drawn = script.prev_element
        if drawn is not None and "MathJax" in drawn.getattr("class", ""):
            drawn.text = ""
        _replace(script, script.text.strip())
    for math in _select(body, "math"):
        frame = math.closest(_FORMULA_FRAMES)
        gap = " " if math.getattr("display") == "block" else ""
        _replace(math if frame is None else frame, f"{gap}{mathml_text(math)}{gap}")


def _select(root: DOMNode, selectors: str) -> list[DOMNode]:
    """Iterating over the library's own list takes a time that grows with the square of its length."""
    return list(root.query_selector_all(selectors).values())


def _replace(node: DOMNode, text: str) -> None:
    node.replace_with(node.owner_document.create_text_node(text))


def _remove(root: DOMNode, selectors: str) -> None:
    for node in reversed(_select(root, selectors)):  # children before their parents
        node.decompose()


def _main_text(body: DOMNode, has_menus: bool) -> str:
    root = _main_part(body) if has_menus else body
    was_index = _is_mostly_links(root)
    for table in reversed([each for each in _select(root, "table") if _is_mostly_links(each)]):
        table.decompose()
    _remove(root, f"{_ASIDES}, {_NAVIGATION if has_menus else 'nav'}")
    letters = _letters(root)
    linked = _linked_letters(root)
    if linked > _MOSTLY_LINKS * letters or (was_index and letters < _STUB_LETTERS):
        return ""
    _mark_scripts(root)
    code = _set_code_aside(root)
    source = _plain_markup(root.html if root is not body else re.sub("^<body[^>]*>", "", root.html))
    guesses = has_menus and root is body  # only then must the library guess at what is a menu
    text = _rendered(source, code, guesses)
    if guesses and len(text) < _LEAST_GUESSED * (letters - linked):
        return _rendered(source, code, guesses=False)
    return text


def _mark_scripts(root: DOMNode) -> None:
    for node in reversed(_select(root, "sup, sub")):
        before = node.prev.text[-1:].strip() if node.prev is not None else ""
        marked = superscript(node.text) if node.tag == "sup" else subscript(node.text, before)
        if before and marked != node.text:
            node.text = marked


def _plain_markup(html: str) -> str:
    """Rewrites what Resiliparse would lose. The parser wrote this markup, so it is regular."""
    html = _LINK_IN_SENTENCE.sub(r"\1\2", _INLINE.sub("", html))
    html = _PARAGRAPH_IN_CELL.sub(r"\1\2", html.replace("\xad", ""))
    html = _NEEDS_PADDING.sub(rf"\g<0>{_PADDING}", _OTHER_BLOCKS.sub(r"<\1div", html))
    return "<div>" * _WRAPPERS + html


def _rendered(source: str, code: list[str], guesses: bool) -> str:
    text: str = extract_plain_text(source, main_content=guesses, alt_texts=False, comments=False)
    text = _BLANK_LINES.sub("\n\n", text.replace(_PADDING, "")).strip()
    return _CODE_MARK.sub(lambda mark: code[int(mark[1])], text)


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
    for node in reversed(_select(root, "pre")):
        if not node.query_selector("br, pre"):
            code.append(node.text.strip("\n").rstrip())
            node.text = f"\ufdd0{len(code) - 1}\ufdd1"
    return code


def _is_mostly_links(node: DOMNode) -> bool:
    return _linked_letters(node) > _MOSTLY_LINKS * _letters(node)


def _linked_letters(node: DOMNode) -> int:
    return count_characters("".join([link.text for link in _select(node, "a[href]")]))


def _letters(node: DOMNode) -> int:
    return count_characters(node.text or "")
