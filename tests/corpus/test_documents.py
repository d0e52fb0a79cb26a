"""Documents: what text they give, and what one costs that gives none."""

import gzip
import io
import os
import random
import signal

import docx
import pytest

from lmstream.base.progress import no_progress
from lmstream.data.cache import ShardCache
from lmstream.data.documents import kinds
from lmstream.data.documents.ebooks import epub_texts, fb2_texts
from lmstream.data.documents.extractor import Extractor
from lmstream.data.documents.html import html_texts
from lmstream.data.documents.office import docx_texts
from lmstream.data.documents.pdf import pdf_texts
from lmstream.data.files.listing import list_corpus
from lmstream.data.files.plan import Plan
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.records import ReadOptions, Reason
from tests.kit import read_all
from tools import sample_documents as made
from tools import samples, tiny

PARAGRAPHS = [f"Café <{n}> & “{' '.join(tiny.prose(45, n).split())}” end." for n in range(24)]
CODE = "def f(x):\n    if x:\n        return 1"


def test_one_text_gives_the_same_words_in_every_format_and_within_archives(bench):
    files = {name: write(PARAGRAPHS) for name, write in made.WRITERS.items()}
    for name, content in files.items():
        bench.write(f"documents/{name}", content)
    bench.write("documents/all.zip", samples.zip_of(files))
    bench.write("documents/all.tar.gz", gzip.compress(samples.tar_of(files)))
    bench.write("documents/b.warc.gz", gzip.compress(files["a.warc"]))
    texts = read_all(bench.folder / "documents", piece_bytes=20_000, shuffle=True)
    assert len(texts) == 3 * len(files) + 1
    for text in texts:
        assert text.content.split() == " ".join(PARAGRAPHS).split(), text.file
        if not text.file.endswith(".pdf"):  # where a page may end with a paragraph
            assert text.content.split("\n\n") == PARAGRAPHS, text.file
    assert len(read_all(bench.folder / "documents/a.docx", split="paragraph")) == len(PARAGRAPHS)


def test_lists_and_code_keep_their_shape_and_navigation_goes():
    title = "<h1>Title<a class=headerlink href=#>¶</a></h1>"
    body = f"{title}<ul><li>one thing</li><li>another</li></ul><pre>{CODE}</pre>"
    for page in (f"<nav>Up</nav>{body}<div class=navfooter>Next</div>", f"<p>Banner</p><main>{body}</main>"):
        assert html_texts(page.encode()).texts == [f"Title\n\n  • one thing\n  • another\n{CODE}"]
    assert html_texts(b"<main><h1>A</h1>" + b"<p><a href=b>An entry of an index</a></p>" * 9).texts == [""]

    document, stream = docx.Document(), io.BytesIO()
    document.styles.add_style("Source Code", 1)
    for text, style in [("Title", "Heading 1"), ("one", "List Bullet"), ("two", "List Number")]:
        document.add_paragraph(text, style)
    for line in CODE.splitlines():
        document.add_paragraph(line, "Source Code")
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, "ab", strict=True):
        cell.text = text
    document.save(stream)
    assert docx_texts(stream.getvalue()).texts == [f"Title\n\n  • one\n  1. two\n\n{CODE}\n\na\tb"]

    parts = [PARAGRAPHS[0], CODE, "- one\n- two", PARAGRAPHS[1]]
    assert pdf_texts(made.pdf(parts)).texts == ["\n\n".join(parts)]
    assert epub_texts(made.epub(["Привет, мир", "и пока"])).texts == ["Привет, мир\n\nи пока"]


@pytest.mark.parametrize(
    ("page", "text"),
    [
        (
            '<div class=chapter><h2><a id="x"/>Head</h2><ul><li><a href=a>A</a> link</li></ul></div>',
            "Head\n\n  • A link",
        ),
        (
            "<main><h2><a role=doc-backlink href=#>Why?</a></h2><p>Because it is so.</p></main>",
            "Why?\n\nBecause it is so.",
        ),
        ("<main><p>Text</p><footer>Imprint</footer><aside>Buy</aside><p hidden>No</p></main>", "Text"),
        ("<main></main><p>Beside it</p>", "Beside it"),
        ("<main><p>10<sup>3</sup>, the 2<sup>nd</sup></p></main>", "10^3, the 2nd"),
        (
            "<main><ul><li>Run<pre>def f():\n\n\n    pass</pre></li></ul></main>",
            "  • Run\ndef f():\n\n\n    pass",
        ),
    ],
)
def test_what_real_pages_do(page, text):
    assert html_texts(page.encode()).texts[0].strip() == text.strip()


def test_a_page_is_decoded_by_its_mark_its_server_its_meta_tag_or_the_setting(bench):
    text = "Привет, мир"
    bare, tagged = f"<p>{text}</p>", f'<meta charset="windows-1251"><p>{text}</p>'
    answer = made.response(tagged.encode("cp1251"), "text/html; charset=windows-1251")
    for name, content, encoding in [
        ("a.html", tagged.encode("cp1251"), "koi8-r"),
        ("a.html", tagged.encode("utf-8-sig"), None),
        ("a.html", tagged.encode("utf-16"), None),
        ("a.html", bare.encode("koi8-r"), "koi8-r"),
        ("a.warc", made.web_archive([answer]), None),
    ]:
        assert [each.content for each in read_all(bench.write(name, content), encoding=encoding)] == [text]
    assert "data.encoding" in read_all(bench.write("a.html", bare.encode("cp1251")))[0].problem
    assert read_all(bench.write("a.html", bytes(range(256))))[0].reason == kinds.BROKEN


def test_a_table_of_numbers_and_a_sloppy_book_lose_nothing():
    rows = "\n".join(f"{7 * row} {row * row}" for row in range(200))
    assert pdf_texts(made.pdf([rows])).texts[0].split() == rows.split()
    book = made.fiction_book(["X"]).replace(b"X", b"a&nbsp;b & c &amp; d &#1103;")
    assert fb2_texts(book).texts == ["a b & c & d я"]


def test_finding_the_place_in_a_web_archive_extracts_no_earlier_page(bench):
    pages = [made.response(made.page([f"Page {number}. {PARAGRAPHS[0]}"])) for number in range(100)]
    path = bench.write("a.warc", made.web_archive(pages))
    listing, extracted = list_corpus("data.train", str(path)), []
    plan, reader = Plan(listing.files, 10_000), PieceReader(listing.root, ReadOptions(), 10_000, no_progress)
    extract = reader.extractor.extract
    reader.extractor.extract = lambda *given: extracted.append(given) or extract(*given)
    last = reader.records(plan.piece(len(plan) - 1))
    assert last == read_all(path, piece_bytes=10_000)[-len(extracted) :]


def test_a_large_archive_is_accounted_for_by_its_members(bench):
    noise = random.Random(0).randbytes(3 << 20)
    bench.write("corpus/b.zip", samples.zip_of({"a.mp4": noise, "b.txt": b"words " * 99, "c.pdf": noise}))
    found = bench.cli("prepare", *bench.settings(), "--json").json["bytes"]
    assert found["kept"] < 20_000
    assert [found["left_out"]["binary"], found["rejected"][kinds.BROKEN]] == pytest.approx(
        [3 << 20] * 2, rel=0.01
    )


def test_a_web_archive_counts_what_is_no_page(bench):
    page = "<p>Привет, мир</p>".encode("cp1251")
    records = [
        made.response(page, "text/html; charset=windows-1251"),
        made.response(page, status="404 Not Found"),
    ]
    archive = made.web_archive(
        [*records, made.response(b"GIF89a", "image/gif"), ("request", "application/http", b"")]
    )
    kept, *others = read_all(bench.write("a.warc", archive))
    assert (kept.content, [each.reason for each in others]) == (
        "Привет, мир",
        [Reason.NOT_A_PAGE, Reason.BINARY],
    )
    for name, content in {
        "cut.warc.gz": gzip.compress(archive)[:-30],
        "cut.warc": archive[:150],
        "no.warc": b"text",
    }.items():
        assert read_all(bench.write(name, content))[-1].reason == Reason.DAMAGED, name


def test_an_odd_answer_in_a_web_archive_costs_only_itself(bench):
    page, html = b"<p>one page</p>", "text/html\r\n"
    answers = [
        made.response(b"f\r\n" + page + b"\r\n0\r\n\r\n", f"{html}Transfer-Encoding: chunked"),
        made.response(gzip.compress(page), f"{html}Content-Encoding: gzip"),
        made.response(b"not gzip at all", f"{html}Content-Encoding: gzip"),
        made.response(page, f"{html}Content-Encoding: unheard-of"),
        made.response(page, "text/html; charset=unheard-of"),
        made.response(page),
    ]
    records = read_all(bench.write("a.warc", made.web_archive(answers)))
    outcomes = [getattr(each, "content", None) or each.reason for each in records]
    assert outcomes == ["one page"] * 2 + ["in a broken document"] * 2 + ["one page"] * 2


def test_a_workbook_is_read_as_tables(bench, task_settings):
    rows = [["Survey"], [], ["Label", "Text", None], [1, 'one, "two"\nthree'], [None, None], [0, 12.5]]
    path = bench.write("a.xlsx", made.workbook([["Notes, by me"]], rows))
    *texts, notes = read_all(path)
    assert [each.content for each in texts] == ['one, "two"\nthree', "12.5"]
    assert (notes.reason, "sheet 1" in notes.problem) == (Reason.OTHER_SHEET, True)
    report = bench.cli(
        "prepare", *bench.settings(*task_settings("classify"), f"data.train={path}"), "--json"
    ).json
    assert report["texts"] == 2


def test_unreadable_documents_are_named_and_every_byte_is_accounted_for(bench):
    files = {
        "scan.pdf": made.pdf([]),
        "locked.pdf": made.pdf(PARAGRAPHS, encrypted=True),
        "cut.docx": made.word(["a"])[:900],
    }
    files |= {
        "good.pdf": made.pdf(PARAGRAPHS),
        "short.txt": b"ab",
        "a.png": bytes(500),
        ".git/objects/a": bytes(70),
    }
    files |= {
        "drafts/b.txt": b"cd" * 99,
        "binary.txt": bytes(range(7)) * 99,
        "a.zip": samples.zip_of({"a.gif": bytes(99)}),
    }
    for name, content in files.items():
        bench.write(f"corpus/{name}", content)
    report = bench.cli("prepare", *bench.settings("data.exclude=[drafts]"), "--json", "--show", 9).json
    assert [each.partition(":")[0] for each in report["unreadable_documents"]] == [
        "cut.docx",
        "locked.pdf",
        "scan.pdf",
    ]
    size = {name: len(content) for name, content in files.items()}
    accounts = report["bytes"]
    assert accounts["total"] == sum(path.stat().st_size for path in bench.corpus.rglob("*") if path.is_file())
    assert accounts["left_out"] == {
        "of no known format": 500,
        "hidden": 70,
        "matched by data.exclude": 198,
        "binary": size["binary.txt"] + size["a.zip"],
    }
    assert accounts["rejected"] == {
        kinds.BROKEN: 900,
        kinds.ENCRYPTED: size["locked.pdf"],
        kinds.SCANNED: size["scan.pdf"],
        "shorter than a block": pytest.approx(2, abs=3),
    }
    assert report["formats"]["pdf"] == size["scan.pdf"] + size["locked.pdf"] + size["good.pdf"]
    assert {each["file"]: each["text"][:20] for each in report["shown"]} == {
        "good.pdf": PARAGRAPHS[0][:20],
        "a.txt": tiny.prose(3000)[:20],
    }
    assert {"reason": "shorter than a block", "text": "short.txt: ab"} in report["shown_rejected"]


def test_a_document_that_hangs_crashes_or_swells_costs_only_itself():
    def reason(extractor, kind, content):
        with pytest.raises(kinds.UnreadableDocumentError) as failure:
            extractor.extract(kind, content)
        assert extractor.extract("html", b"<p>next</p>").texts == ["next"]
        extractor.close()
        return failure.value.args

    slow = made.pdf(PARAGRAPHS * 300)
    assert "takes over" in reason(Extractor(max_seconds=0.1), "pdf", slow)[1]
    crashing = Extractor(
        on_wait=lambda: os.kill(crashing._worker.process.pid, signal.SIGSEGV) if pdf_is_out else None
    )
    pdf_is_out = True
    with pytest.raises(kinds.UnreadableDocumentError, match="crashes"):
        crashing.extract("pdf", slow)
    pdf_is_out = False
    assert crashing.extract("html", b"<p>next</p>").texts == ["next"]
    bomb = samples.zip_of({"META-INF/container.xml": bytes(200 << 20)})
    assert reason(Extractor(max_memory=150 << 20), "epub", bomb)[0] == kinds.TOO_LARGE


def test_extraction_is_cached_and_a_damaged_entry_is_made_again(tmp_path):
    cache, content = ShardCache(str(tmp_path), 10**9), made.pdf(PARAGRAPHS)
    expected, again = Extractor(cache).extract("pdf", content).texts, Extractor(cache)
    assert (again.extract("pdf", content).texts, again._worker) == (expected, None)
    [entry] = cache.entries()
    entry.path.write_bytes(entry.path.read_bytes()[:-1])
    assert again.extract("pdf", content).texts == expected
    assert cache.clear() == entry.size
