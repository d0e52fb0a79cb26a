"""Repeated paragraphs: what `lmstream dedup` finds, and what data.drop then cuts out of the texts."""

import ast
import io
import os
import re
import shutil
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream.cli.commands import dedup as command
from lmstream.data.texts.drop_list import DropList
from lmstream.data.texts.paragraphs import Paragraphs
from lmstream.data.texts.records import BadText, Reason, Text
from lmstream.data.texts.selection import Selection
from lmstream.run.console import Console
from tests.kit import read_all
from tools import sample_documents, samples, tiny
from tools.benchmarks.paragraphs import HEADER

FOOTER = (
    "Did you like this page? Then subscribe to our weekly newsletter, and follow this archive everywhere."
)
BODIES = [tiny.prose(120, seed) for seed in range(60)]
LICENCE = HEADER.strip().split("\n")


def dedup(folder, files, keep="first", part=None, **settings):
    """Returns the report, the list's lines, and the records that a run would read."""
    for name, content in files.items():
        (path := folder / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    asked = {"data.train": str(folder / "corpus"), **{f"data.{key}": each for key, each in settings.items()}}
    report = command.dedup(asked, folder / "drop.txt", part, False, Console(io.StringIO()), keep)
    return report, (folder / "drop.txt").read_text().split("\n")[4:-1], read(folder, **settings)


def read(folder, template=None):
    drop = DropList.open(str(folder / "drop.txt"))
    return read_all(
        folder / "corpus", selection=Selection({}, template, drop=drop, source=next(iter(drop.sources)))
    )


def contents(records):
    return [each.content for each in records if isinstance(each, Text)]


def files_of(texts, ending="txt"):
    return {f"{number:02d}.{ending}": text for number, text in enumerate(texts)}


def test_a_header_of_all_60_files_is_removed_counted_and_leaves_the_line_numbers_alone(tmp_path):
    texts = [HEADER + body for body in BODIES]
    report, [line], records = dedup(tmp_path, files_of(texts))
    assert contents(records) == [texts[0], *BODIES[1:]]
    assert line.startswith("paragraph: 00.txt, lines 1-7, and 59 other texts: Harbour Archive, third edition")
    cut = [(each.reason, each.size) for each in records if isinstance(each, BadText)]
    assert cut == [(Reason.REPEATED, len(HEADER))] * 59
    assert records[1].location.shifts == ((0, HEADER.count("\n")),)
    assert (report["paragraphs"], report["most_repeated"][0]["copies"]) == (1, 59)
    assert report["paragraph_bytes"] == pytest.approx(59 * len(HEADER), rel=0.02)

    listed = (drop := tmp_path / "drop.txt").read_text()
    drop.write_text(re.sub("keep [0-9a-f]{16}", "", listed))
    assert contents(read(tmp_path)) == BODIES
    drop.write_text(listed.replace(line, ""))
    assert contents(read(tmp_path)) == texts


def test_prepare_counts_the_paragraphs_under_their_reason(bench):
    dedup(bench.folder, files_of(HEADER + body for body in BODIES[:6]))
    report = bench.cli("prepare", *bench.settings("data.drop=drop.txt"), "--json").json
    assert (report["texts"], report["rejected"]) == (7, {Reason.REPEATED: 5})


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "a.arrow", "files.zip"])
def test_records_lose_a_header_and_a_footer_that_no_blank_line_sets_off(tmp_path, name):
    texts = [f"{HEADER.strip()}\n{body}{FOOTER}" for body in BODIES[:8]]
    _, lines, records = dedup(tmp_path, {name: samples.write(name, texts)})
    assert contents(records) == [texts[0], *(body.strip() for body in BODIES[1:8])]
    assert len(lines) == 2


def test_documents_lose_their_footer(tmp_path):
    pages = [sample_documents.page([" ".join(body.split()), FOOTER]) for body in BODIES[:6]]
    _, [line], records = dedup(tmp_path, files_of(pages, "html"))
    assert [FOOTER in each for each in contents(records)] == [True] + [False] * 5
    assert line.startswith("paragraph: 00.html, and 5 other texts: Did you like")


def test_wrapping_case_and_line_endings_do_not_hide_a_paragraph(tmp_path):
    footers = [textwrap.fill(FOOTER.replace("?", ","), width) for width in (50, 60, 70, 80, 200)]
    texts = [
        f"{body}\n{footer}\n" for body, footer in zip(BODIES, [*footers, footers[0].upper()], strict=False)
    ]
    _, _, records = dedup(tmp_path, files_of([*texts[:5], texts[5].replace("\n", "\r\n")]))
    assert contents(records) == [texts[0], *BODIES[1:6]]


def test_a_paragraph_needs_no_full_stop(tmp_path):
    header = "You may copy this text and give it away, with or without changes,\n"
    header += "provided that you meet the following terms:\n\n"
    assert contents(dedup(tmp_path, files_of(header + body for body in BODIES[:6]))[2])[1:] == BODIES[1:6]


def test_what_recurs_by_nature_stays(tmp_path):
    letters = [
        f"{HEADER}Introduction\n\nDear reader,\n\n{body}\nThank you.\n\nYours sincerely,\nThe editors\n"
        + f"\n{FOOTER}\n" * (3 * (number < 4))
        for number, body in enumerate(BODIES[:30])
    ]
    _, _, records = dedup(tmp_path, files_of(letters))
    assert contents(records)[1:] == [letter.removeprefix(HEADER) for letter in letters[1:]]


def test_a_long_header_makes_no_copies_of_short_texts_and_many_near_copies_are_still_found(tmp_path):
    header = tiny.prose(400, 99) + "\n"
    bodies = [tiny.prose(40, seed) for seed in range(30)]
    words = tiny.prose(1200, 98).split(" ")
    versions = [" ".join("changed" if n % 120 == at else x for n, x in enumerate(words)) for at in range(25)]
    report, _, records = dedup(tmp_path, files_of([*(header + body for body in bodies), *versions]))
    assert contents(records) == [header + bodies[0], *bodies[1:], versions[0]]
    assert report["near_copies"] == 24


def test_stubs_that_share_a_header_and_differ_in_their_titles_are_no_copies(tmp_path):
    titles = [" ".join(body.split()[:3]) for body in BODIES]
    stubs = [f"{HEADER}SPDX-License-Identifier: GPL-2.0\n\n{title} {n}\n" for n, title in enumerate(titles)]
    assert dedup(tmp_path, files_of(stubs))[0]["near_copies"] == 0


PYTHON = f'''\
import collections
import contextlib
import dataclasses
import functools
import importlib
import itertools
import subprocess
from typing import Any, Callable, Iterable, Iterator, Mapping, Optional, Sequence, Union


def rotate_the_hidden_states(query_states, key_states, cosines, sines, position_ids=None):
    """{FOOTER}"""
    # {FOOTER}
    return query_states * cosines + key_states * sines
'''
C = '#include "a_header.h"\n#define A_LONG_MESSAGE "' + FOOTER + '"\nint main(void) {\n  return 0;\n}\n'


@pytest.mark.parametrize(
    ("ending", "code", "opening", "mark", "closing"),
    [
        ("py", PYTHON, [], "# ", []),
        ("py", PYTHON, ['"""'], "", ['"""']),
        ("c", C, [], "// ", []),
        ("c", C, ["/*"], " * ", [" */"]),
    ],
)
def test_source_files_lose_their_licence_and_none_of_their_code(
    tmp_path, ending, code, opening, mark, closing
):
    header = "\n".join([*opening, *((mark + line).rstrip() for line in LICENCE), *closing, ""])
    codes = [f"{code}\nwords = {' '.join(body.split())!r};\n" for body in BODIES[:6]]
    first = "#!/usr/bin/env python\n" * (mark == "# ")
    files = files_of([first + header + each for each in codes], ending)
    _, _, records = dedup(tmp_path, files | {".git/HEAD": ""})
    assert contents(records) == [first + each for each in (header + codes[0], *codes[1:])]


def test_a_comment_that_is_cut_in_part_is_still_closed(tmp_path):
    licence = "\n".join(LICENCE[2:])
    texts = [f'"""Module {n}.\n\n{licence}"""\nwords = {BODIES[n].split()}\n' for n in range(6)]
    _, _, records = dedup(tmp_path, files_of(texts))
    for number, text in enumerate(contents(records)[1:], 1):
        assert "Harbour" not in text
        assert ast.get_docstring(ast.parse(text)).startswith(f"Module {number}.")


def test_what_the_template_adds_stays(tmp_path):
    template = f"{FOOTER}\n\n{{text}}"
    _, [line], records = dedup(tmp_path, files_of(f"{x}\n{HEADER}" for x in BODIES[:6]), template=template)
    assert [(FOOTER in each, "warranty" in each) for each in contents(records)[1:]] == [(True, False)] * 5
    assert "00.txt, lines 14-18," in line


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ("first", 0),
        ("last", 5),
        ("newest", 2),
        ("oldest", 3),
        ("longest", 4),
        ("01.*", 1),
        ("corpus/*3.*", 3),
    ],
)
def test_the_user_says_which_copy_is_kept(tmp_path, keep, kept):
    longer = [" Read more." * (number == 4) for number in range(6)]
    texts = [[f"{HEADER}{BODIES[n]}{longer[n] * 9}", BODIES[10] + longer[n]] for n in range(6)]
    files = files_of(map(samples.json_lines, texts), "jsonl")
    dedup(tmp_path, files)
    for name, day in zip(files, [3, 4, 9, 1, 5, 6], strict=True):
        os.utime(tmp_path / "corpus" / name, (0, 86_400 * day))
    found = [each for each in dedup(tmp_path, {}, keep)[2] if isinstance(each, Text)]
    for shared in (HEADER, BODIES[10]):
        assert [each.file for each in found if shared in each.content] == [f"{kept:02d}.jsonl"]


def test_parts_and_passes_give_the_same_list_with_the_lines_of_the_file(tmp_path, monkeypatch):
    texts = [tiny.prose(3000, seed) + f"\n{FOOTER}" * (seed >= 130) for seed in range(160)]
    texts += [texts[3]]
    content = "\n" + samples.json_lines(texts).replace("\n", "\n\n")
    assert len(content) > 2 << 20
    _, whole, _ = dedup(tmp_path, {"a.jsonl": content})
    assert [line.split(": ")[1] for line in whole] == [
        "a.jsonl, line 262, and 29 other texts",
        "a.jsonl, line 322",
    ]

    monkeypatch.setattr(command, "UNIT_PIECES", 1)
    monkeypatch.setattr("lmstream.data.dedup.hashing.usable_cores", lambda: 1)
    monkeypatch.setattr(command, "Matches", lambda *x, made=command.Matches: made(*x, keys_at_once=5000))
    dedup(tmp_path, {}, part="2/2")
    shutil.move(tmp_path / "drop.txt", tmp_path / "whole.txt")
    assert dedup(tmp_path, {}, part="1/2")[1] == whole


def test_a_paragraph_has_the_key_that_stored_lists_give_it():
    assert Paragraphs.of([HEADER]).keys.tolist() == [
        9456412470957483024,
        13761132703649309963,
        9294225951705646261,
    ]


_LINES = st.sampled_from(
    [*LICENCE, FOOTER, f"# {FOOTER}", "x = f(y);", "    Indented.", "/*", "#if", "。", "#"]
)


@given(st.lists(st.lists(_LINES | st.text(max_size=4), max_size=12).map("\n".join), max_size=4))
def test_the_paragraphs_of_a_text_do_not_depend_on_its_neighbours(texts):
    def rows(found, number):
        return sorted(zip(*(each[found.texts == number].tolist() for each in found[:4:2]), strict=True))

    together = Paragraphs.of(texts)
    for number, text in enumerate(texts):
        alone = Paragraphs.of([text])
        assert rows(together, number) == rows(alone, 0)
        assert (
            (alone.firsts >= 0) & (alone.firsts < alone.stops) & (alone.stops <= text.count("\n") + 1)
        ).all()
