"""A document's visible text is kept or counted. `tools/checks/document_readers.py` asks other readers too."""

import contextlib
import subprocess
import sys
import time

import psutil
import pytest

from lmstream.data.documents import kinds
from lmstream.data.documents.ebooks import epub_texts
from lmstream.data.documents.extractor import Extractor
from lmstream.data.documents.html import html_texts
from lmstream.data.documents.office import docx_texts
from lmstream.data.documents.pdf import pdf_texts
from tests.kit import read_all
from tools import sample_documents as made
from tools.checks.document_readers import uncounted
from tools.sample_documents import SENTENCES, Run

THREE_QUARTERS = "<mfrac><mn>3</mn><mn>4</mn></mfrac>"
KATEX = (
    f'<span class="katex"><span class="katex-mathml"><math><semantics><mrow>{THREE_QUARTERS}</mrow>'
    r'<annotation encoding="application/x-tex">\frac{3}{4}</annotation></semantics></math></span>'
    '<span class="katex-html" aria-hidden="true"><span>4</span><span>3</span></span></span>'
)
WIKIPEDIA = (
    '<span class="mwe-math-element"><span style="display: none;"><math><semantics><mi>x</mi>'
    r'<annotation encoding="application/x-tex">{\displaystyle x^{2}}</annotation>'
    "</semantics></math></span><img alt=x></span>"
)


@pytest.mark.parametrize("frame", ["{}", "<main>{}</main>"])
@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<p>这个药<b>不</b>能吃</p>", "这个药不能吃"),
        ("<p>x <b>≤</b> 5 since <time>3 May</time></p>", "x ≤ 5 since 3 May"),
        (
            "<p>By <a rel=author href=a>Ann Lee</a> in <span class=jp>東京</span> today</p>",
            "By Ann Lee in 東京 today",
        ),
        (
            "<h2>序</h2><table><tr><td>男<td><td><p>女</p><tr><td>1<td>2<td>3</table>",
            "序\n\n男\t\t\t\t女\n1\t\t2\t\t3",
        ),
        ("<ul><li>Install <a href=a>Python</a> first</ul>", "• Install Python first"),
        ("<figure><pre>x = 1</pre><figcaption>A listing</figcaption></figure>", "x = 1\nA listing"),
        ("<div class=sidebar-layout><p>All of the text</p></div>", "All of the text"),
        (
            '<p>It does <span style="display:none">not </span>sail to Ber&shy;gen</p>',
            "It does sail to Bergen",
        ),
        ("<p><ruby>漁<rp>(</rp><rt>りょう</rt><rp>)</rp>師<rt>し</rt></ruby>です</p>", "漁師です"),
        ("<p>It is <math><msup><mn>2</mn><mn>5</mn></msup></math>.</p>", "It is 2^5."),
        (f"<p><math><msqrt>{THREE_QUARTERS}</msqrt><mo>≤</mo><mi>x</mi></math></p>", r"\sqrt{\frac{3}{4}}≤x"),
        (f"<p>Take {KATEX} of {WIKIPEDIA}.</p>", r"Take \frac{3}{4} of x^{2}."),
        ('<p>So <script type="math/tex">a_1</script> is</p>', "So a_1 is"),
        (
            "<p>x<sup>2</sup>, 2<sup>n+1</sup>, 101<sub>2</sub>, H<sub>2</sub>O</p>",
            "x^2, 2^{n+1}, 101_2, H2O",
        ),
    ],
)
def test_a_page_reads_as_a_browser_shows_it(frame, markup, text):
    assert html_texts(frame.format(markup).encode()).texts == [text]


@pytest.mark.parametrize("sentence", SENTENCES.values(), ids=SENTENCES)
def test_every_character_survives_in_an_element_of_its_own(sentence):
    markup = "".join(f"<em>{each}</em>" for each in sentence)
    assert html_texts(f"<p>{markup}</p>".encode()) == ([sentence], 0)
    assert docx_texts(made.word_of(paragraph(*map(run, sentence)))) == ([sentence], 0)
    assert epub_texts(made.epub([sentence])).texts == [sentence]


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*runs):
    return f"<w:p>{''.join(runs)}</w:p>"


def math(tag, text):
    return f"<m:{tag}><m:r><m:t>{text}</m:t></m:r></m:{tag}>"


BOX = f"<w:txbxContent>{paragraph(run('Boxed'))}</w:txbxContent>"
TWICE = (
    f"<mc:AlternateContent><mc:Choice>{BOX}</mc:Choice><mc:Fallback>{BOX}</mc:Fallback></mc:AlternateContent>"
)
RUBY = f"<w:r><w:ruby><w:rt>{run('りょうし')}</w:rt><w:rubyBase>{run('漁師')}</w:rubyBase></w:ruby></w:r>"


@pytest.mark.parametrize(
    ("runs", "text", "left_out"),
    [
        ([run("does "), run("not ", '<w:vanish w:val="0"/>'), run("sail")], "does not sail", 0),
        ([run("does "), run("not ", "<w:vanish/>"), run("sail")], "does sail", 3),
        ([RUBY, run("です")], "漁師です", 4),
        ([run("10"), *(run(each, '<w:vertAlign w:val="superscript"/>') for each in "23")], "10^23", 0),
        ([run("10"), run("3", '<w:position w:val="8"/>')], "10^3", 0),
        ([run("x "), '<w:r><w:sym w:font="Symbol" w:char="F0A3"/></w:r>', run(" 5")], "x ≤ 5", 0),
        ([f"<m:oMath><m:sSup>{math('e', 2)}{math('sup', 5)}</m:sSup></m:oMath>"], "2^5", 0),
        ([f"<m:oMath><m:f>{math('num', 3)}{math('den', 4)}</m:f></m:oMath>"], r"\frac{3}{4}", 0),
        ([run("Beside"), f"<w:r>{TWICE}</w:r>"], "Beside\n\nBoxed", 0),
        ([f"<w:ins>{run('new')}</w:ins><w:del><w:r><w:delText>old</w:delText></w:r></w:del>"], "new", 0),
    ],
)
def test_a_word_document_reads_as_word_shows_it(runs, text, left_out):
    assert docx_texts(made.word_of(paragraph(*runs))) == ([text], left_out)


def test_footnotes_follow_the_text_that_cites_them():
    body = paragraph(run("It sails."), '<w:r><w:footnoteReference w:id="7"/></w:r>') + paragraph(
        run("Daily.")
    )
    notes = f'<w:footnote w:id="7">{paragraph(run(" Not in winter."))}</w:footnote>'
    assert docx_texts(made.word_of(body, notes)) == (["It sails.[1]\n\nDaily.\n\n[1] Not in winter."], 0)


def test_what_is_left_out_of_a_document_is_counted():
    lines = [f"Line {'abcdefg'[number % 7] * (number % 9 + 1)}" for number in range(100)]
    extractor = Extractor()
    assert extractor.extract("html", made.page(["Text"])) == (["Text"], len("HomeAboutImprint"))
    assert extractor.extract("docx", made.word(["Text"])) == (["Text"], len("Arunningheader"))
    assert extractor.extract("epub", made.epub(["Text"])) == (["Text"], len("Contents"))
    assert extractor.extract("pdf", made.pdf(["\n".join(lines)])).left_out == 3 * len("Arunningheader1")


def test_prepare_reports_what_was_left_out_and_names_an_empty_document(bench):
    bench.write("corpus/b.html", made.page(["Text"]))
    bench.write("corpus/c.docx", made.word(["One", "Two"]))
    bench.write("corpus/empty.pdf", b"")
    report = bench.cli("prepare", *bench.settings("data.short_texts=pack"), "--json").json
    assert report["left_out_characters"] == len("HomeAboutImprint") + len("Arunningheader")
    assert report["unreadable_documents"] == ["empty.pdf: it has no bytes; fetch or save it again"]


def test_the_comparison_with_another_reader_notices_a_lost_word():
    assert uncounted("这个药不能吃 Home", kinds.Extraction(["这个药不能吃"], 4)) == ""
    assert "不" in uncounted("这个药不能吃 Home", kinds.Extraction(["这个药能吃"], 4))


def test_a_book_is_read_in_the_encoding_that_it_declares():
    assert epub_texts(made.epub(["A lone café"])).texts == ["A lone café"]
    assert epub_texts(made.epub(["A lone café"], "iso-8859-1")).texts == ["A lone café"]


@pytest.mark.parametrize(
    ("head", "body", "text"),
    [
        ("<meta charset=Shift_JIS>", "①番の船".encode("cp932"), "①番の船"),
        ("<meta charset=EUC-JP>", b"\xad\xa1" + "番の船".encode("euc_jp"), "①番の船"),
        ("<meta charset=ISO-2022-JP>", "漁師".encode("iso2022_jp"), "漁師"),
        ("<meta charset=ks_c_5601-1987>", "똠방각하".encode("cp949"), "똠방각하"),
        ("<meta charset=gb2312>", "朱镕基".encode("gbk"), "朱镕基"),
        ("<meta charset=iso-8859-1>", "“5 €”".encode("cp1252"), "“5 €”"),
        ("<!-- <meta charset=koi8-r> --><meta charset=windows-1251>", "Паром".encode("cp1251"), "Паром"),
    ],
)
def test_a_page_is_decoded_as_a_browser_decodes_it(bench, head, body, text):
    [found] = read_all(bench.write("a.html", head.encode() + b"<p>" + body + b"</p>"))
    assert found.content == text


def test_a_line_end_in_a_workbook_is_a_line_end(bench):
    path = bench.write("a.xlsx", made.workbook([["text"], ["one_x000D_\ntwo_x000D_three, max_x0041_"]]))
    assert [each.content for each in read_all(path)] == ["one\ntwo\nthree, max_x0041_"]


def pdf_text(*runs):
    return pdf_texts(made.drawn_pdf(runs)).texts[0]


@pytest.mark.parametrize("lam_alef", ["لا", "\ufefb"], ids=["two letters", "a presentation form"])
def test_an_arabic_pdf_gives_the_words_as_written(lam_alef):
    drawn = [*"GPS ", *")مكيلع( ", *"2024 ", "م", lam_alef, *"سلا"]
    expected = "السلام 2024 (عليكم) GPS"
    assert pdf_text(Run(72, 700, drawn)) == expected
    mirrored = [{"(": ")", ")": "("}.get(glyph, glyph) for glyph in drawn]
    assert pdf_text(Run(72, 700, mirrored)) == expected
    # As a browser prints it: each glyph is an object of its own, with its text beside it.
    apart = [
        Run(72 + 6 * at, 700, [glyph], actual_text="" if glyph.isascii() else glyph)
        for at, glyph in enumerate(drawn)
    ]
    assert pdf_text(*apart) == expected


def test_a_pdf_keeps_its_vowel_marks_and_its_quotations_from_the_right():
    assert pdf_text(Run(72, 700, "مكيلع بتك"), Run(120, 703, "\u064e")) == "كَتب عليكم"
    assert pdf_text(Run(72, 700, "He said םולש םכל twice")) == "He said לכם שלום twice"
    assert pdf_text(Run(72, 700, "مكيلع 🙂 بتك")) == "كتب 🙂 عليكم"
    syllable = Run(78, 700, "िक", actual_text="कि")  # the vowel is drawn before its consonant
    assert pdf_text(Run(60, 700, "वह "), syllable, Run(90, 700, "नारा पर है")) == "वह किनारा पर है"


@pytest.mark.parametrize("text", [SENTENCES["zh"], SENTENCES["ja"], "เรามาหาปลาทะเลกลางอาว"])
def test_lines_of_a_script_without_spaces_are_joined_without_one(text):
    lines = [Run(72, 700 - at, text[at : at + 12]) for at in range(0, len(text), 12)]
    assert pdf_text(*lines) == text


def test_the_rows_of_a_table_in_a_pdf_stay_rows():
    rows = [["Port", "Boats", "Catch"], ["North Bergen", "12", "3400"], ["Oslo", "7", "9100"]]
    cells = [
        Run(72 + 150 * column, 700 - 12 * number, cell)
        for number, row in enumerate(rows)
        for column, cell in enumerate(row)
    ]
    assert pdf_text(*cells) == "\n".join(map("\t".join, rows))


@pytest.mark.parametrize("rise", [3, 6])
def test_a_power_in_a_pdf_stays_a_power_within_its_line(rise):
    runs = [Run(72, 700, "It holds 10"), Run(138, 700 + rise, "23", size=6), Run(151, 700, "atoms")]
    assert pdf_text(*runs) == "It holds 10^23 atoms"


def test_no_control_character_reaches_the_text():
    content = made.drawn_pdf([Run(72, 700, "A glyph\x81 without\x07 meaning")])
    assert Extractor().extract("pdf", content) == (["A glyph without meaning"], 2)


def test_an_empty_document_and_a_bottomless_page_are_named(bench):
    [deep] = read_all(bench.write("deep.html", b"<div>x" * 40_000))
    assert (deep.reason, deep.problem.partition(" over")[0]) == (
        kinds.TOO_LARGE,
        "deep.html: its tags are nested",
    )
    [empty] = read_all(bench.write("a.zip", made.zip_of({"a.html": b""})))
    assert (empty.reason, "a.html: it has no bytes" in empty.problem) == (kinds.BROKEN, True)


def test_a_busy_worker_ends_with_the_process_that_started_it():
    program = (
        "import os, signal\n"
        "from lmstream.data.documents.extractor import Extractor\n"
        "def stop():\n"
        "    print(extractor._worker.process.pid, flush=True)\n"
        "    os.kill(os.getpid(), signal.SIGTERM)\n"
        "extractor = Extractor(on_wait=stop)\n"
        "extractor.extract('html', (b'<div>x' * 2000 + b'</div>' * 2000) * 400)\n"
    )
    pid = int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=False).stdout)
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        while worker.status() != psutil.STATUS_ZOMBIE:
            if (seconds := worker.cpu_times().user) > 3:
                worker.kill()
            assert seconds <= 3
            time.sleep(0.02)
