"""Writes formulas as TeX, from MathML and from Word's equations, and marks the powers in running text."""

import re
from typing import Any

DOMNode = Any  # Resiliparse's type stubs lack its methods for selectors
_OMML = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
_POWER = re.compile(r"[-−+]?\d+|[-−+]\w+|[b-df-np-z]")  # not the ending of 2nd, 2e or 1a
_SUM = re.compile(r"\w{1,3}(?:[-−+/.]\w{1,3})+")
_ACCENTS = {
    mark: name
    for name, marks in {
        "bar": "¯‾ˉ\u0304\u0305",
        "hat": "^ˆ\u0302",
        "tilde": "~˜\u0303",
        "vec": "→\u20d7",
        "dot": "˙\u0307",
    }.items()
    for mark in marks
}
_INVISIBLE_OPERATORS = dict.fromkeys(range(0x2061, 0x2065))


def superscript(text: str) -> str:
    """Raised text within a line. Without a mark, 10³ would read as 103."""
    if _POWER.fullmatch(text):
        return f"^{text}"
    return f"^{{{text}}}" if _SUM.fullmatch(text) else text


def subscript(text: str, before: str) -> str:
    """Lowered text within a line. H2O needs no mark, but 101₂ would read as 1012."""
    return f"_{text}" if before[-1:].isdigit() and text[:1].isdigit() else text


def mathml_text(math: DOMNode) -> str:
    """The author's own TeX if the formula holds it, as those of KaTeX and Wikipedia do."""
    source = math.query_selector('annotation[encoding="application/x-tex"]')
    text = source.text if source is not None else _from_mathml(math)
    return re.sub(r"^\{\\(?:display|text)style (.*)\}$", r"\1", " ".join(text.split()))


def _from_mathml(node: DOMNode) -> str:
    if node.tag in ("annotation", "annotation-xml", "mphantom"):
        return ""
    children = node.children.values()
    if not (parts := [_from_mathml(child) for child in children]):
        text: str = node.text.translate(_INVISIBLE_OPERATORS)
        if node.tag == "mspace":
            return " "
        if node.tag == "mtext":
            return text
        return f" {text.strip()} " if node.tag == "mi" and len(text.strip()) > 1 else text.strip()
    match node.tag, parts:
        case "mover", [base, above] if above in _ACCENTS:
            return f"\\{_ACCENTS[above]}{{{base}}}"
        case "msup" | "mover", [base, above]:
            return _scripts(base, above=above)
        case "msub" | "munder", [base, below]:
            return _scripts(base, below)
        case "msubsup" | "munderover", [base, below, above]:
            return _scripts(base, below, above)
        case "mfrac", [numerator, denominator]:
            return _fraction(numerator, denominator)
        case "msqrt", _:
            return _root("".join(parts))
        case "mroot", [base, degree]:
            return _root(base, degree)
        case "mfenced", _:
            return f"{node.getattr('open', '(')}{','.join(parts)}{node.getattr('close', ')')}"
        case "mtable", _:
            return _matrix(parts)
        case "mtr" | "mlabeledtr", _:
            return " & ".join(parts)
        case "mmultiscripts", _:
            return _multiscripts(parts, [child.tag for child in children])
    return _sequence(parts)


def _multiscripts(parts: list[str], tags: list[str]) -> str:
    """Pairs of a lower and an upper script follow the base; those after `mprescripts` stand before it."""
    cut = tags.index("mprescripts") if "mprescripts" in tags else len(tags)
    before = "".join(_scripts("{}", *parts[first : first + 2]) for first in range(cut + 1, len(parts), 2))
    after = "".join(_scripts("", *parts[first : first + 2]) for first in range(1, cut, 2))
    return before + parts[0] + after


def omml_text(element: Any) -> str:
    """Takes an lxml element of one of Word's equations."""
    tag = str(element.tag).removeprefix(_OMML)
    if tag == "t":
        return element.text or ""
    if tag.endswith(("Pr", "}del")):
        return ""

    def each(name: str) -> list[str]:
        return [omml_text(child) for child in element.iterfind(_OMML + name)]

    def part(name: str) -> str:
        return "".join(each(name))

    def symbol(name: str, default: str) -> str:
        found = element.find(f"{_OMML}{tag}Pr/{_OMML}{name}")
        return default if found is None else found.get(f"{_OMML}val", "")

    match tag:
        case "sSup" | "sSub" | "sSubSup":
            return _scripts(part("e"), part("sub"), part("sup"))
        case "sPre":
            return _scripts("{}", part("sub"), part("sup")) + part("e")
        case "limLow":
            return _scripts(part("e"), part("lim"))
        case "limUpp":
            return _scripts(part("e"), above=part("lim"))
        case "nary":
            return f"{_scripts(symbol('chr', '∫'), part('sub'), part('sup'))} {part('e')}"
        case "func":
            return f"{part('fName')} {part('e')}"
        case "f":
            return _fraction(part("num"), part("den"))
        case "rad":
            return _root(part("e"), part("deg"))
        case "d":
            return symbol("begChr", "(") + symbol("sepChr", "|").join(each("e")) + symbol("endChr", ")")
        case "acc" | "bar":
            mark = symbol("chr", "^" if tag == "acc" else "¯")
            return f"\\{_ACCENTS[mark]}{{{part('e')}}}" if mark in _ACCENTS else part("e") + mark
        case "m" | "eqArr":
            return _matrix(each("mr") + each("e"))
        case "mr":
            return " & ".join(each("e"))
    return _sequence([omml_text(child) for child in element])


def _sequence(parts: list[str]) -> str:
    """A space keeps a script apart from the digit after it."""
    text = ""
    for part in parts:
        text += f" {part}" if part[:1].isdigit() and text[-2:-1] in ("^", "_") else part
    return text


def _scripts(base: str, below: str = "", above: str = "") -> str:
    base = base.strip()
    if re.search(r"[-+−=^_]", base[1:]) and not base.endswith((")", "]", "|")):
        base = f"{{{base}}}"
    return base + _script("_", below.strip()) + _script("^", above.strip())


def _script(mark: str, text: str) -> str:
    return f"{mark}{{{text}}}" if len(text) > 1 else text and mark + text


def _fraction(numerator: str, denominator: str) -> str:
    return f"\\frac{{{numerator}}}{{{denominator}}}"


def _root(base: str, degree: str = "") -> str:
    return f"\\sqrt[{degree}]{{{base}}}" if degree else f"\\sqrt{{{base}}}"


def _matrix(rows: list[str]) -> str:
    return " ".join([r"\begin{matrix}", r" \\ ".join(rows), r"\end{matrix}"])
