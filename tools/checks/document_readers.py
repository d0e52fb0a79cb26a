"""Compares lmstream's text of documents in eight languages with what independent readers give.

    python -m tools.checks.document_readers [FILE ...]

It needs `chromium`, `pdftotext` and LibreOffice's `soffice` on PATH, and fonts for the scripts, such as Noto.
Chromium and LibreOffice also write the documents. Each must read exactly as it was written. And no character
that the other reader sees may be missing from lmstream's text, unless it is counted as left out.
Files that are named get only the second test.
"""

import argparse
import html
import re
import subprocess
import sys
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lmstream.data.documents.extractor import Extractor
from lmstream.data.documents.kinds import Extraction
from tools.sample_documents import SENTENCES

_TABLE = [["Port", "Boats", "Catch"], ["North Bergen", "12", "3400"], ["Oslo", "7", "910"]]
_SHOW_TEXT = """<meta charset="utf-8"><iframe src="{}" onload="
    document.body.textContent = this.contentDocument.body.innerText"></iframe>"""


def uncounted(reference: str, found: Extraction) -> str:
    """The reference's characters that are missing from the text, if they are more than were counted."""
    missing = _characters(reference) - _characters("".join(found.texts))
    return "".join(missing.elements()) if missing.total() > found.left_out else ""


def _characters(text: str) -> Counter[str]:
    """Readers differ in their spaces, marks of direction, hyphens and bullets, and in how they compose."""
    decomposed = unicodedata.normalize("NFKD", text)
    return Counter(each for each in decomposed if unicodedata.category(each)[0] in "LMNS")


def _write_pages(folder: Path) -> dict[str, str]:
    """Returns what each page says, by its language."""
    said = {}
    rows = "".join(f"<tr><td>{'<td>'.join(row)}" for row in _TABLE)
    for language, sentence in SENTENCES.items():
        long = (" " if " " in sentence else "").join([sentence] * 4)  # it takes several lines
        stressed = re.sub("[不な]|(?<= )\\S+(?= )", r"<b>\g<0></b>", sentence)
        body = f"<p>{long}</p><p>{stressed}</p>"
        said[language] = f"{long}\n{sentence}"
        if language == "en":
            body += (
                f"<p>x <b>≤</b> 10<sup>3</sup> since <time>3 May</time></p><table width=100%>{rows}</table>"
            )
            said[language] += "\n".join(["\nx ≤ 10^3 since 3 May", *map("\t".join, _TABLE)])
        direction = "rtl" if unicodedata.bidirectional(sentence[0]) in ("R", "AL") else "ltr"
        start = f'<!doctype html><html lang="{language}" dir="{direction}"><meta charset="utf-8">'
        (folder / f"{language}.html").write_text(f"{start}<body>{body}</body></html>")
    return said


def _run(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout


def _chromium(work: Path, *arguments: str) -> str:
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    local = ["--no-sandbox", "--allow-file-access-from-files", f"--user-data-dir={work}/chromium"]
    return _run("chromium", "--headless", "--disable-gpu", *offline, *local, *arguments)


def _libreoffice(work: Path, target: str, files: Sequence[Path], *arguments: str) -> None:
    profile = f"-env:UserInstallation={work.as_uri()}/libreoffice"
    _run("soffice", profile, "--headless", *arguments, "--convert-to", target, "--outdir", work, *files)


def _write_documents(work: Path) -> list[Path]:
    pages = sorted(work.glob("*.html"))
    for page in pages:
        printed = page.with_suffix(".printed.pdf")
        _chromium(work, "--no-pdf-header-footer", f"--print-to-pdf={printed}", page.as_uri())
    for target in ("pdf", "docx:MS Word 2007 XML"):
        _libreoffice(work, target, pages, "--infilter=HTML (StarWriter)")
    return sorted(path for ending in ("html", "pdf", "docx") for path in work.glob(f"*.{ending}"))


def _reference(path: Path, work: Path) -> str:
    if path.suffix == ".pdf":
        return _run("pdftotext", path, "-")
    if path.suffix == ".html":
        (frame := work / "frame.htm").write_text(_SHOW_TEXT.format(path.resolve().as_uri()))
        shown = _chromium(work, "--dump-dom", frame.as_uri())
        return html.unescape(shown.partition("<body>")[2].partition("</body>")[0])
    _libreoffice(work, "txt:Text (encoded):UTF8", [path])
    return (work / f"{path.stem}.txt").read_text()


def _faults(path: Path, work: Path, extractor: Extractor, said: str | None) -> list[str]:
    found = extractor.extract(path.suffix[1:], path.read_bytes())
    text = re.sub(r"\n\s*", "\n", re.sub(r"\t+", "\t", found.texts[0]))
    faults = [f"it reads {text!r}"] if said is not None and text != said else []
    if not _characters(reference := _reference(path, work)):
        faults.append("the other reader gave no text")
    if missing := uncounted(reference, found):
        faults.append(
            f"{len(missing):,} characters are missing and {found.left_out:,} counted: {missing[:60]}"
        )
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="PDF, DOCX, or HTML in UTF-8")
    files = parser.parse_args().files
    extractor = Extractor()
    failed = 0
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        said = {} if files else _write_pages(work)
        files = files or _write_documents(work)
        for path in files:
            faults = _faults(path, work, extractor, said.get(path.name.partition(".")[0]))
            print(f"{path.name}: {'; '.join(faults) or 'ok'}", flush=True)
            failed += bool(faults)
    print(f"{len(files) - failed} of {len(files)} documents agree")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
