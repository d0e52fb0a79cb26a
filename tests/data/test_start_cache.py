"""What a start takes from its cache equals what it would work out from the files and the journal."""

import json
import os
import random
import shutil
import signal
from dataclasses import astuple, replace

import pytest

import lmstream
from lmstream.base import disk
from lmstream.base.errors import InputError
from lmstream.base.progress import no_progress
from lmstream.base.run_directory import RunDirectory
from lmstream.base.start_cache import StartCache
from lmstream.data.files import listing
from lmstream.data.files.listing import list_corpus
from lmstream.data.files.plan import Plan
from lmstream.data.files.storage import CorpusFile
from lmstream.data.files.table import FileTable
from lmstream.data.following import lost_files
from lmstream.data.following.known_files import Changes
from lmstream.data.following.lost_files import LostFile, LostFiles, outward_clue
from lmstream.data.history import SourceHistory
from lmstream.data.texts.records import FilePlace
from lmstream.run.events import FilesChanged, Start, to_line
from lmstream.run.journal import Journal
from lmstream.run.mirror.layout import small_files
from lmstream.training import corpus_record
from lmstream.training.corpus_record import PlanFile, cache_history, fold_changes
from lmstream.training.loop import follower
from lmstream.training.start.stored_plan import open_corpora
from tools import tiny
from tools.checks.intervention_storm import deliver

PIECE_BYTES = 100
ODD_NAMES = ["", "é", "\udcff", "a\0b", "x/y"]


@pytest.fixture
def caches_all(monkeypatch):
    monkeypatch.setattr(listing, "_LEAST_CACHED", 0)
    monkeypatch.setattr(corpus_record, "_LEAST_CACHED_BYTES", 0)
    monkeypatch.setattr(corpus_record, "ENTRIES_A_SAVE", 1)


def some_file(chance, number):
    name = f"{chance.choice(ODD_NAMES)}{number}.{chance.choice(['txt', 'gz', 'pdf'])}"
    size = chance.choice([0, 0, 1, 30, 70, 100, 101, 450])
    version, pinned = chance.choices(["", "7", "é"], k=2)
    return CorpusFile(name, size, version, pinned, chance.random() < 0.5, *chance.choices([0, 3], k=2))


def pieces_of(plan):
    pieces = map(plan.piece, range(len(plan)))
    return [[(astuple(span.file), span.start, span.stop) for span in piece] for piece in pieces]


def plain_pieces(files):
    groups, room = [], -1
    for file in files:
        if file.size > room or len(groups[-1]) == 1024:
            groups.append([])
            room = PIECE_BYTES
        groups[-1].append(file)
        room -= file.size
    for first, *others in groups:
        if first.size <= PIECE_BYTES or first.name.endswith(".pdf"):
            yield [(astuple(file), 0, file.size) for file in (first, *others)]
        else:
            for start in range(0, first.size, PIECE_BYTES):
                yield [(astuple(first), start, min(first.size, start + PIECE_BYTES))]


@pytest.mark.parametrize("seed", range(10))
def test_packed_files_are_the_files_and_make_the_pieces_of_a_plain_loop(seed, tmp_path):
    chance, cache = random.Random(seed), StartCache(tmp_path, may_write=True)
    files = [some_file(chance, number) for number in range(60)]
    files[30:30] = [CorpusFile(f"{number}.md", 0) for number in range(1100 * (seed == 0))]
    cache.save("table", "", FileTable.of(files).pack())
    table = FileTable.unpack(cache.load("table", ""))
    assert list(map(astuple, table)) == list(map(astuple, table[:])) == list(map(astuple, files))
    assert astuple(table[-1]) == astuple(files[-1])
    plan = Plan(files[:-20], PIECE_BYTES)
    grown = plan.copy()
    grown.extend(files[-20:])
    assert pieces_of(plan) == list(plain_pieces(files[:-20]))
    assert pieces_of(grown) == pieces_of(plan) + list(plain_pieces(files[-20:]))
    assert all(grown.has_file(file.name) for file in files)
    assert not (plan.has_file(files[-1].name) or grown.has_file("txt"))


def test_a_value_is_given_back_only_whole_and_for_its_key(tmp_path):
    StartCache(tmp_path / "cache").save("name", "key", "value")
    assert not (tmp_path / "cache").exists()
    cache = StartCache(tmp_path / "cache", may_write=True)
    cache.save("name", "key", "value")
    assert [cache.load("name", "key"), cache.load("name", "other"), cache.load("other", "key")] == [
        "value",
        None,
        None,
    ]
    whole = (path := cache.folder / "name").read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert cache.load("name", "key") is None
    StartCache(tmp_path / "renamed" / "cache", may_write=True).save("name", "key", "value")
    assert not (tmp_path / "renamed").exists()
    run = RunDirectory.at(tmp_path)
    assert run.start_cache not in small_files(run)


@pytest.mark.parametrize("collides", [False, True])
def test_lost_files_and_their_copies_each_behave_like_a_dict(collides, monkeypatch):
    if collides:
        monkeypatch.setattr(lost_files, "_hash", len)
    chance, pairs = random.Random(0), [(LostFiles(), {})]
    names = [f"{odd}{number}" for odd in ODD_NAMES for number in range(3)]
    for step in range(400):
        (lost, plain), name = chance.choice(pairs), chance.choice(names)
        if step % 50 == 49:
            pairs.append((chance.choice([lost.copy(), LostFiles.unpack(lost.pack())]), dict(plain)))
        elif name in plain:
            assert lost.pop(name) == plain.pop(name)
        else:
            place = FilePlace(chance.choice([name, "moved"]), 5, "", f"{step % 3}" * 32)
            plain[name] = LostFile(place, chance.choice(["has vanished", "has shrunk"]), (0, step))
            lost.add(name, plain[name])
        for lost, plain in pairs:
            assert (list(lost), len(lost), list(lost.latest())[::-1]) == (
                list(plain),
                len(plain),
                [*plain.values()],
            )
            assert {each: lost[each] for each in names if each in lost} == plain
            alike = [each for each in reversed(plain) if plain[each].place.fingerprint[0] == "1"]
            assert list(lost.with_clue("1" * 8)) == list(lost.with_clue("1" * 32)) == alike


def some_event(chance, step, names):
    added = [some_file(chance, f"{step}-{each}") for each in range(chance.choice([0, 1, 1, 3]))]
    gone = {name: chance.choice(["has vanished", "has shrunk"]) for name in chance.sample(names, 2)}
    places = {
        name: FilePlace(chance.choice([name, f"moved/{name}"]), 9, "1", chance.choice(["", f"{step:032d}"]))
        for name in chance.sample(names, 1)
    }
    changes = Changes(added, gone, chance.sample(names, 1), places)
    names += [file.name for file in added]
    at = (step // 25, step % 25 // 2, chance.random() < 0.5)
    return FilesChanged(
        step=step, plan=int(chance.random() < 0.1), source=chance.randrange(2), at=at, **changes.stored()
    )


def all_that_shows(history, planned):
    known, plan = history.known, history.plan or planned
    lost = {name: known.gone[name] for name in known.gone}
    clues = [each for place, *_ in lost.values() for each in (place.fingerprint, outward_clue(*place[:2]))]
    return [
        [list(each.items()) for each in (known.places, known.by_path, lost)],
        list(map(known.lost_with, clues)),
        (pieces_of(plan), plan.size, history.absences, history.losses, history.last_arrival),
        [(history.pieces_before(epoch, plan), list(history.arrivals(epoch))) for epoch in range(4)],
        [history.has_waited_at(epoch, window) for epoch in range(4) for window in range(14)],
    ]


@pytest.mark.parametrize("seed", range(8))
def test_a_cached_history_equals_a_plain_replay_whatever_becomes_of_the_journal(seed, tmp_path, caches_all):
    chance, run = random.Random(seed), RunDirectory.at(tmp_path)
    files = [CorpusFile(f"{number}.txt", 60) for number in range(3)]
    source = {"piece_bytes": PIECE_BYTES, "window_pieces": 2, "files": [(each.name, 60) for each in files]}
    document = {"format": 1, "number": 0, "tokenizer": "", "data.train": [source, source], "data.eval": []}
    run.plan.write_text(json.dumps(document))
    events, names = [], [file.name for file in files]
    for _ in range(14):
        match chance.choice(["grow", "grow", "grow", "restore", "edit", "damage", "replan"]):
            case "grow":
                steps = range(len(events), len(events) + chance.randrange(12))
                events += [some_event(chance, step, names) for step in steps]
            case "restore":  # from a mirror that is behind
                del events[chance.randint(0, len(events)) :]
            case "edit" if events:
                row = chance.randrange(len(events))
                events[row] = replace(events[row], source=1 - events[row].source)
            case "damage" if (run.start_cache / "history").exists():
                os.truncate(run.start_cache / "history", 40)
            case "replan":
                document["number"] = 1 - document["number"]
                run.plan.write_text(json.dumps(document))
        run.journal.write_text("".join(map(to_line, [Start(step=0, settings={}), *events])))
        journal, cache = Journal(run), StartCache(run.start_cache)
        folded = fold_changes(PlanFile.read(run.plan, cache), journal, cache)
        own = [event for event in events if event.plan == document["number"]]
        assert len(folded) == 2 * bool(own)
        for index, (history, was_followed) in enumerate(folded):
            planned = Plan(files, PIECE_BYTES, 2)
            replayed = SourceHistory({file.name: FilePlace(file.name, 60) for file in files})
            for event in (each for each in own if each.source == index):
                replayed.apply(
                    Changes.parse(event.added, event.gone, event.back, event.places), event.at, planned
                )
            assert all_that_shows(history, planned) == all_that_shows(replayed, planned)
            assert was_followed == any(each.source == index for each in own)
        if chance.random() < 0.7:
            cache_history(run, journal)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Changes, "parse", None)
                assert len(fold_changes(PlanFile.read(run.plan, cache), journal, cache)) == len(folded)


def retarget(link, target):
    link.unlink()
    link.symlink_to(target)


CHANGES = {
    "a new file": lambda top: (top / "a/new.txt").write_text("new"),
    "a new file in an empty folder": lambda top: (top / "empty/new.txt").write_text("new"),
    "a new file of no known format": lambda top: (top / "a/new.bin").write_text("new"),
    "a lost file": lambda top: (top / "a/deep/2.txt").unlink(),
    "a lost folder": lambda top: shutil.rmtree(top / "a"),
    "a renamed file": lambda top: (top / "a/1.txt").rename(top / "a/3.txt"),
    "a longer file": lambda top: os.truncate(top / "a/deep/2.txt", 99),
    "another time": lambda top: os.utime(top / "a/1.txt", ns=(1, 1)),
    "a private file": lambda top: (top / "a/1.txt").chmod(0o600),
    "a longer file behind a link": lambda top: os.truncate(top.parent / "outside.txt", 99),
    "a new file behind a link": lambda top: (top.parent / "beside/new.txt").write_text("new"),
    "a link that leads elsewhere": lambda top: retarget(top.parent / "between", top / "a/1.txt"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_cached_listing_is_used_until_anything_changes(change, tmp_path, caches_all, monkeypatch):
    top = tmp_path / "corpus"
    for folder in (top / "a/deep", top / "empty", tmp_path / "beside"):
        folder.mkdir(parents=True)
    for name in ("a/1.txt", "a/deep/2.txt", "\udcff.txt", ".hidden", "../outside.txt", "../beside/4.txt"):
        (top / name).write_text("some text")
    (tmp_path / "between").symlink_to(tmp_path / "outside.txt")
    (top / "link.txt").symlink_to(tmp_path / "between")
    (top / "linked").symlink_to(tmp_path / "beside")
    waits = []
    cache = StartCache(tmp_path / "cache", may_write=True, meanwhile=lambda: waits.append(1))
    before = list_corpus("data.train", str(top), cache=cache)
    for _ in range(2):
        expected = list_corpus("data.train", str(top))
        assert list_corpus("data.train", str(top), cache=cache) == expected
        with monkeypatch.context() as patch:
            patch.setattr(listing, "_list", None)
            assert list_corpus("data.train", str(top), cache=cache) == expected
        if expected == before:
            CHANGES[change](top)
    assert expected != before
    assert len(waits) == 4
    without = list_corpus("data.train", str(top), exclude=["link*"], cache=cache)
    assert without == list_corpus("data.train", str(top), exclude=["link*"]) != expected


def test_a_change_is_seen_where_no_process_has_an_exit_status(tmp_path, caches_all):
    (top := tmp_path / "corpus").mkdir()
    (top / "1.txt").write_text("text")
    cache = StartCache(tmp_path / "cache", may_write=True)
    list_corpus("data.train", str(top), cache=cache)
    (top / "2.txt").write_text("text")
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # as a program inherits it from some launchers
    try:
        assert list(list_corpus("data.train", str(top), cache=cache).files.names) == ["1.txt", "2.txt"]
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_file_that_grows_behind_a_link_during_the_listing_is_listed_again(
    tmp_path, caches_all, monkeypatch
):
    def grow_afterwards(*arguments):
        found = real(*arguments)
        os.truncate(target, 99)
        return found

    (top := tmp_path / "corpus").mkdir()
    (target := tmp_path / "target.txt").write_text("text")
    (top / "link.txt").symlink_to(target)
    cache, real = StartCache(tmp_path / "cache", may_write=True), listing._list
    monkeypatch.setattr(listing, "_list", grow_afterwards)
    assert [list_corpus("data.train", str(top), cache=cache).files[0].size for _ in range(2)] == [4, 99]


@pytest.mark.parametrize("private", [None, "a", "a/2.txt", "b/1.txt"])
def test_a_few_files_show_who_may_read_all(private, tmp_path, monkeypatch):
    paths = [tmp_path / folder / f"{number}.txt" for folder in "ab" for number in range(4)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.parent.chmod(0o755)
        path.write_text("text")
        path.chmod(0o644)
    if private:
        (tmp_path / private).chmod(0o700)
    sample = list_corpus("data.train", str(tmp_path)).access_sample
    real = os.stat
    above = {str(each) for each in (tmp_path, *tmp_path.parents)}  # pytest makes these private
    monkeypatch.setattr(os, "stat", lambda path, **more: real("/" if path in above else path, **more))
    assert len(sample) <= 2
    assert disk.is_public(sample) == disk.is_public(map(str, paths)) == (private is None)


def test_a_resume_from_the_cache_is_exact_and_still_refuses_a_changed_corpus(bench, no_export, caches_all):
    corpus = bench.folder / "many"
    corpus.mkdir()
    for number in range(6):
        (corpus / f"{number}.txt").write_text(f"{number} {tiny.prose(300 + number)}")
    run = RunDirectory.at(bench.train(f"data.train={corpus}", "train.steps=1"))
    journal, cache = Journal(run), StartCache(run.start_cache, may_write=True)

    def reopened(cache):
        [found] = open_corpora(run, journal, journal.config.data, False, cache, no_progress).train
        return pieces_of(found.plan), found.warnings(), found.may_be_edited

    nowhere = StartCache(bench.folder / "nowhere")
    assert reopened(cache) == reopened(cache) == reopened(nowhere)
    assert sorted(os.listdir(run.start_cache)) == ["history", "listing-0", "plan"]
    os.utime(corpus / "3.txt", ns=(1, 1))
    assert reopened(cache) == reopened(cache) == reopened(nowhere)
    assert "may have been edited" in reopened(cache)[1][0]
    os.truncate(corpus / "3.txt", 5)
    for _ in range(2):
        with pytest.raises(InputError, match=r"3\.txt had .* bytes and now has 5"):
            lmstream.resume(run.path, {"train.steps": 2})


def test_a_following_run_caches_its_history_as_it_goes(bench, no_export, caches_all, monkeypatch):
    monkeypatch.setattr(follower, "ENTRIES_A_SAVE", 1)
    deliver(bench.folder / "inbox/a.txt", tiny.prose(600))
    settings = [f"data.train={bench.folder}/inbox", "data.follow=true", "train.schedule=wsd", "train.steps=1"]
    run = RunDirectory.at(bench.train(*settings))
    deliver(bench.folder / "inbox/b.txt", tiny.prose(600, 1))
    lmstream.resume(run.path, {"train.steps": 2})
    monkeypatch.setattr(Changes, "parse", None)  # so that the arrival cannot come from the journal
    cache = StartCache(run.start_cache)
    [(history, _)] = fold_changes(PlanFile.read(run.plan, cache), Journal(run), cache)
    assert list(history.known.places) == ["a.txt", "b.txt"]
