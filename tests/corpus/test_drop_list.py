"""A list for data.drop can be edited or written by hand, and goes on finding its texts after an upgrade."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream.base.errors import InputError
from lmstream.data.documents.extractor import Extractor
from lmstream.data.files.plan import Plan
from lmstream.data.texts import drop_list
from lmstream.data.texts.conversations import ConversationParser
from lmstream.data.texts.drop_file import Place, copy_line, paragraph_line, parse_line
from lmstream.data.texts.drop_list import DropList, is_edited, text_ids, write_drop_list
from lmstream.data.texts.file_places import FilePlaces
from lmstream.data.texts.records import BadText, Location, Origin, Reason, SpanPlace, Text
from lmstream.data.texts.selection import Selection
from tests.kit import read_all, stored_status
from tools import sample_documents, samples, tiny
from tools.tiny_tasks import as_lines

TEXTS = [f"text number {number} of the file" for number in range(1, 301)]


def read_with(folder, listed, template=None, **reading):
    (drop := folder.parent / "drop.txt").write_bytes(listed.encode())
    return read_all(folder, 1024, selection=Selection({}, template, drop=DropList.open(str(drop))), **reading)


def contents(records):
    return [each.content for each in records if isinstance(each, Text)]


def test_an_example_has_the_id_that_released_lists_give_it():
    record = {"prompt": "Hi", "completion": "Hello"}
    conversations = list(ConversationParser().examples(record, Origin("a.jsonl", "line 1", 0)))
    assert text_ids("chats", 0, conversations)[0] == [920082360036933228]


def test_a_document_is_dropped_whatever_is_extracted_from_it_but_not_once_it_is_edited(bench, monkeypatch):
    for name in ("b.html", "c.html"):
        bench.write(f"corpus/{name}", sample_documents.page([tiny.prose(100)]))
    assert bench.cli("dedup", *bench.settings(), "--to", "drop.txt").code == 0
    extract = Extractor.extract

    def with_a_footnote(*given):
        [text], left_out = extract(*given)
        return [f"{text}\n[1] A footnote."], left_out

    monkeypatch.setattr(Extractor, "extract", with_a_footnote)
    prepare = ["prepare", *bench.settings("data.drop=drop.txt"), "--json"]
    assert bench.cli(*prepare).json["rejected"] == {Reason.EXACT_COPY: 1}
    bench.write("corpus/c.html", sample_documents.page([tiny.prose(100, seed=1)]))
    assert bench.cli(*prepare).json["rejected"] == {}


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.arrow", "a.txt"])
def test_a_line_written_by_hand_drops_the_record_at_that_place(tmp_path, name):
    (corpus := tmp_path / "corpus" / "sub").mkdir(parents=True)
    content = "\n".join(TEXTS).encode() if name == "a.txt" else samples.write(name, TEXTS)
    for folder in (corpus, corpus.parent):
        (folder / name).write_bytes(content)
    entries = [f"{name}, line 2: loss 9.1", "", f"corpus/{name}, Rows 250-251", f"{corpus.parent}/{name}:300"]
    listed = "\r\n".join(["\ufeff# junk", *entries])
    records = read_with(corpus.parent, listed, split="line")
    assert contents(records) == [x for n, x in enumerate(TEXTS, 1) if n not in (2, 250, 251, 300)] + TEXTS
    assert [each.reason for each in records if isinstance(each, BadText)] == [Reason.LISTED] * 4


def test_a_line_may_count_from_a_byte_as_messages_about_large_files_do(tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "a.txt").write_text(content := "\n".join(TEXTS))
    start = content.index("\n", 2048) + 1
    kept = contents(read_with(corpus, f"a.txt, line 2 counting from byte {start}", split="line"))
    assert set(TEXTS) - set(kept) == {content[start:].split("\n")[1]}


@pytest.mark.parametrize("template", [None, "<file>\n{text}\n<end>"])
def test_in_running_text_it_cuts_those_lines_out(tmp_path, template):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "a.txt").write_text("\n".join(TEXTS))
    records = read_with(corpus, "a.txt, lines 2-3\na.txt, line 299\na.txt, lines 301-400", template)
    kept = "\n".join(x for n, x in enumerate(TEXTS, 1) if n not in (2, 3, 299))
    assert "".join(contents(records)) == (template or "{text}").format(text=kept)
    cut = sum(each.size for each in records if isinstance(each, BadText))
    assert cut == len("\n".join(TEXTS)) - len(kept)


def test_a_whole_file_a_member_and_an_id_can_be_named(tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "a: b.html").write_bytes(sample_documents.page([tiny.prose(100)]))
    (corpus / "c.zip").write_bytes(samples.write("files.zip", TEXTS[:2]))
    (corpus / "d.jsonl").write_text("".join(json.dumps({"id": n, "text": TEXTS[n]}) + "\n" for n in (7, 8)))
    records = read_with(corpus, "a: b.html: jwt\nc.zip/in/0000.txt\nd.jsonl, id 7")
    assert contents(records) == [TEXTS[1], TEXTS[8]]
    assert contents(read_with(corpus, "a: b.html\nc.zip")) == TEXTS[7:9]


def test_a_name_that_fits_no_file_or_two_is_reported(tmp_path):
    (path := tmp_path / "drop.txt").write_text("one/a.txt, line 1\nb.zip/c.txt\ntypo.txt, line 1")
    sources = [("/data/one", ["a.txt", "b.zip"]), ("/data/two", ["a.txt"])]
    [warning] = DropList.open(str(path)).check_places(sources)
    assert warning.endswith("does not have: typo.txt")
    path.write_text("a.txt, line 1")
    with pytest.raises(InputError, match=r"/data/one/a\.txt or /data/two/a\.txt"):
        DropList.open(str(path)).check_places(sources)


def test_entries_that_name_no_text_are_reported(bench, monkeypatch, no_export):
    monkeypatch.setattr(Plan.__init__, "__defaults__", (4096, 32))
    bench.write("texts/a.jsonl", as_lines({"id": n, "text": text} for n, text in enumerate(TEXTS)))
    bench.write("texts/b.txt", "one\n\ntwo\n")
    bench.write("texts/c.zip", samples.write("files.zip", TEXTS[:2]))
    good = ["a.jsonl, id 299", "texts/a.jsonl, lines 300-310", "b.txt, line 3", "c.zip/in/0001.txt", "c.zip"]
    idle = ["a.jsonl, id 300", "a.jsonl, line 301", "b.txt, line 2", "b.txt, line 4", "c.zip/typo.txt"]
    listed = bench.write("drop.txt", "\n".join(good + idle))
    settings = ["data.train=texts", "data.short_texts=pack", f"data.drop={listed}"]
    [warning] = bench.cli("prepare", *bench.settings(*settings), "--json").json["warnings"]
    assert warning.split("\n  ")[1:] == idle
    run = bench.train(*settings, "train.steps=1", "eval.blocks=0", "sample.every=off")
    assert warning in stored_status(run)["warnings"]
    listed.write_text("a.jsonl, record 7")
    assert "a.jsonl, record 7" in bench.cli("resume", run, "train.steps=2").err


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 4))), st.integers(1, 12))
def test_a_record_lies_in_each_range_that_holds_its_line(ranges, line):
    places = [Place("a", first, first + more) for first, more in ranges]
    found = FilePlaces(places).of(Text("a", "x", location=Location(line)), SpanPlace("", 0, lambda _: 0))
    assert sorted(place for place, _ in found) == sorted(x for x in places if x.first <= line <= x.last)


def test_dedup_names_a_record_and_a_file_that_two_sources_have(bench):
    for folder in ("one", "two"):
        bench.write(f"{folder}/a.json", json.dumps([{"text": folder}, {"text": TEXTS[0]}]))
    bench.cli("dedup", "data.train=[{path: one}, {path: two}]", "--to", "drop.txt")
    assert f"exact copy: {bench.folder}/two/a.json, record 2: " in (bench.folder / "drop.txt").read_text()


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        (b"a.txt, line 1\nexact copy: a.txt, line 3: Cut short [0123", "brackets"),
        (b"a.txt, line 1\na.txt, lines 9-3", "range"),
        (b"a.txt, line 1\na.txt, line three", "FILE, line 17"),
        (b"a.txt, line 1\na.txt: 17", "FILE, line 17"),
        (b"a.txt, line 1\na.txt: lines 3 and 5", "FILE, line 17"),
        *[
            (f"a.txt, line 1\na.txt{place}".encode(), "FILE, line 17")
            for place in (": 17 # junk", ": 17: junk", ": page 3", ": see page 3", " #17", ": id=4711")
        ],
        ("a.txt, line 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_line_that_is_no_entry_is_refused(tmp_path, content, remedy):
    (path := tmp_path / "drop.txt").write_bytes(content)
    with pytest.raises(InputError, match=r"line [12] is no entry") as raised:
        DropList.open(str(path))
    assert remedy in str(raised.value)


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("a.txt: line 17", Place("a.txt", 17, 17)),
        ("a.txt,\tlines  3 to 1,200  # junk", Place("a.txt", 3, 1200)),
        ("a.json, records 3-9: id 7", Place("a.json", 3, 9, by_record=True)),
        ("outline 3.pdf: 40 tokens: line 2", Place("outline 3.pdf")),
        ("a.pdf: highest loss, 6.15 in: 12 3", Place("a.pdf")),
        ("a.pdf: auth0-client-secret", Place("a.pdf")),
        ("v1.2 #3/a.txt, line 4", Place("v1.2 #3/a.txt", 4, 4)),
        ("a.jsonl, id Issue #12", Place("a.jsonl", id="Issue #12")),
    ],
)
def test_a_place_may_be_typed_in_several_ways(line, place):
    assert parse_line(line) == place


_WORDS = [
    "a.txt",
    ", line ",
    "s ",
    "1",
    ",000",
    "-",
    ":",
    ": ",
    "paragraph",
    " [",
    "drop ",
    "0" * 16,
    "]",
    ", id ",
]


@given(st.lists(st.sampled_from(_WORDS) | st.text(max_size=2)).map("".join))
def test_any_line_is_an_entry_or_is_refused(line):
    with contextlib.suppress(ValueError):
        entry = parse_line(line)
        assert not isinstance(entry, Place) or (entry.file in line and 0 <= entry.first <= entry.last)


def test_dedup_keeps_a_persons_lines_hides_keys_and_renews_its_index(bench, monkeypatch):
    monkeypatch.setattr(drop_list, "INDEXED_FROM", 0)
    key = "ghp_" + "x7Kq2LmN9pRt4VwY1zAb3CdE5fGh6J" + "0s8TuB"
    texts = [f"{'word ' * words}{key} \x1b[2J and so on." for words in (0, 8, 20)]
    bench.write("corpus/b.jsonl", samples.json_lines(texts * 2))
    path = bench.write("drop.txt", "# junk\nb.jsonl, line 1\n")
    bench.cli("dedup", *bench.settings(), "--to", path, "--keep", "newst").refused("newest", "no file")
    for _ in range(2):
        shown = bench.cli("dedup", *bench.settings(), "--to", path, "--exact").out
    listed = path.read_text()
    assert key[:8] not in listed + shown
    assert "\x1b" not in listed
    assert [line.split(": ")[:2] for line in listed.split("\n")[4:-1]] == [
        ["# junk"],
        ["b.jsonl, line 1"],
        *(["exact copy", f"b.jsonl, line {number}"] for number in (4, 5, 6)),
    ]
    with monkeypatch.context() as patched:
        patched.delattr(drop_list, "_parsed_table")
        indexed = DropList.open(str(path))
    path.write_text(listed.replace("# junk", "# another remark"))
    again = DropList.open(str(path))
    assert (again.digest, again.places, len(again.lines)) == (indexed.digest, indexed.places, 3)
    path.write_text(listed.rpartition("exact copy")[0])
    assert DropList.open(str(path)).digest != indexed.digest
    edited = path.read_text()
    bench.cli("dedup", *bench.settings(), "--to", path, "--exact").refused("has been edited", "another name")
    assert path.read_text() == edited


def test_a_list_is_edited_once_an_entry_is_changed_but_not_by_sorting_or_saving_it(tmp_path):
    entries = [copy_line("exact copy", "a.txt", "Ёж", 1), paragraph_line("b\udc80.txt", 5, "Terms", 2, [3])]
    write_drop_list(path := tmp_path / "drop.txt", {"settings": {}, "sources": {}}, entries)
    listed = path.read_bytes()
    for content, expected in [
        (b"\xef\xbb\xbf" + b" \r\n".join([*sorted(listed.split(b"\n")), b"c.txt, line 3"]), False),
        (listed.replace(b"exact copy", b"# exact copy"), True),
        (listed.replace(b"keep 0000000000000002", b""), True),
        (listed.partition(b"\n")[2], True),
    ]:
        path.write_bytes(content)
        assert is_edited(path) == expected


@pytest.mark.parametrize("version", [1, 2])
def test_a_list_of_an_earlier_format_keeps_its_digest_and_takes_lines_by_hand(tmp_path, version):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "a.jsonl").write_text(samples.json_lines(TEXTS[:3]))
    header = json.dumps({"format": version, "texts": 1, "digest": "abc", "settings": {}, "sources": {}})
    [text_id], _ = text_ids("", 0, [Text("a.jsonl", TEXTS[0])])
    assert contents(read_with(corpus, f"{header}\n{text_id:016x} n\n")) == TEXTS[1:3]
    assert DropList.open(str(tmp_path / "drop.txt")).digest == "abc"
    assert contents(read_with(corpus, f"{header}\n{text_id:016x} n\na.jsonl, line 3")) == TEXTS[1:2]
    with pytest.raises(InputError, match="is empty"):
        read_with(corpus, "\n")
    with pytest.raises(InputError, match="not a whole list"):
        read_with(corpus, f"{header}\n")
