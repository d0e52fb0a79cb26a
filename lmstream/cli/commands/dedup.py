"""`dedup`: finds copies and repeated paragraphs, and writes the list of what data.drop leaves out."""

import hashlib
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from lmstream.base import atomic, disk, phrases
from lmstream.base.config import dotted, values
from lmstream.base.config.checks import refuse_settings_of_other_tasks
from lmstream.base.config.schema import Config
from lmstream.base.config.sources import DOCUMENTS, KIND_OF_TASK
from lmstream.base.errors import InputError
from lmstream.base.locks import locked
from lmstream.data import report
from lmstream.data.corpora import Corpora, Corpus, check_outside_corpus, describe_corpora, drop_list_settings
from lmstream.data.counts import Counts
from lmstream.data.dedup import matching
from lmstream.data.dedup.entries import Entries
from lmstream.data.dedup.hashing import UNIT_PIECES, Source, Unit, close_readers, hash_units, overlap_hashes
from lmstream.data.dedup.matching import Matches
from lmstream.data.dedup.preference import Preference
from lmstream.data.documents.kinds import library_versions
from lmstream.data.file_names import file_namer
from lmstream.data.formats.reader import PieceReader
from lmstream.data.kinds import read_options_for, with_kinds
from lmstream.data.rules import reading_rules
from lmstream.data.texts.drop_list import DropList, is_edited, listing_digest, write_drop_list
from lmstream.data.texts.records import ReadOptions, Text
from lmstream.run.console import Console
from lmstream.run.describe import table
from lmstream.training.launch.lifecycle import disk_errors_explained

_SHOWN = 5
_LOCK = "dedup.lock"
_DIGEST_LENGTH = 16
_MAX_EVAL_HASHES = 20_000_000  # about as many words
_REASONS = {"exact_copies": matching.EXACT, "near_copies": matching.NEAR, "eval_overlaps": matching.OVERLAPS}

_ByKind = dict[str | None, ReadOptions]  # how each kind of source is read; other tasks know no kinds


def dedup(
    given: dotted.Settings, to: Path, part: str | None, exact: bool, console: Console, keep: str = "first"
) -> dict[str, Any]:
    (number, parts), to, started = values.part_of(part), to.expanduser().resolve(), time.monotonic()
    config = dotted.build({"run": ".", "model.name": "."} | given | {"data.drop": None, "data.follow": False})
    config, corpora = with_kinds(config, Corpora.find(config.data, console.progress), console.progress)
    _check_target(to, corpora.train)
    preference = Preference(keep, corpora.train)
    options = _read_options(config, "model.name" in given)
    near = not (exact or all(options[each.source.kind].parser for each in corpora.train))
    work = to.with_name(f"{to.name}.work")
    with disk_errors_explained():
        folder = work / _digest(corpora, options, near)
        folder.mkdir(parents=True, exist_ok=True)
        units = _units(
            corpora.train,
            options,
            config,
            folder,
            near,
            _eval_hashes(corpora.eval, options, config, folder, console),
        )
        own = units[len(units) * (number - 1) // parts : len(units) * number // parts]
        if done := sum(unit.is_done for unit in own):
            console.info(f"going on from {work}, which has {done:,} of {phrases.count(len(own), 'unit')}")
        hash_units(own, console.progress)
        with ExitStack() as stack:
            # Only one of the parts that end together writes the list. It may have removed the work already.
            with suppress(OSError):
                stack.enter_context(locked(work / _LOCK, create=True))
            if missing := sum(not unit.is_done for unit in units):
                ending = (
                    f"the part that ends last writes {to}" if folder.exists() else f"another has written {to}"
                )
                console.info(f"part {number} of {parts} is done; {ending}")
                return {"complete": not folder.exists(), "units_left": missing * folder.exists()}
            _check_target(to, corpora.train)  # again, as hours may have passed
            stack.callback(close_readers)
            found = _write_list(units, corpora.train, config, preference, to, folder, console)
            _remove_work(work)
    warnings = [*(each for corpus in corpora.train for each in corpus.warnings()), *found["warnings"]]
    found |= {"seconds": time.monotonic() - started, "warnings": warnings, "complete": True, "units_left": 0}
    console.info(
        table(
            ("corpus", describe_corpora(corpora.train)),
            *_describe(found, near, bool(corpora.eval)),
            ("next", f"train with data.drop={to}"),
        )
    )
    for warning in warnings:
        console.warn(warning)
    return found


def _check_target(to: Path, corpora: Sequence[Corpus]) -> None:
    if to.is_dir() or not disk.can_write(to.parent):
        raise InputError(f"cannot write to {to}", "give --to a file, in a folder where you may write")
    check_outside_corpus(to, corpora, "where it would be read as text")
    if to.exists():
        try:
            DropList.open(str(to))
        except InputError as error:
            cause = f"{to} exists, and is not an earlier list"
            raise InputError(cause, phrases.first_line(error), "give --to another name") from None
        if is_edited(to):
            raise InputError(
                f"{to} has been edited, and a new list would undo what was deleted or changed in it",
                "give --to another name and repeat the edits there, or delete that file",
            )


def _read_options(config: Config, has_model: bool) -> _ByKind:
    refuse_settings_of_other_tasks(config)
    data = config.data
    if config.task in KIND_OF_TASK:
        return {kind: read_options_for(kind, config) for kind in KIND_OF_TASK.values()}
    if config.task == "masked":
        return {None: read_options_for(DOCUMENTS, config)}
    from lmstream.engine.build import model_spec_for  # these import torch, which plain text does not need
    from lmstream.engine.tasks.build import resolve_task

    if not has_model:
        raise InputError(f"task={config.task} needs model.name", "give the settings that you will train with")
    corpora = Corpus.find_all("data.train", data.train, data=data)
    task, _ = resolve_task(config, model_spec_for(config), corpora, lambda *_: None)
    return {None: task.encoder.read_options(data)}


def _digest(corpora: Corpora, options: _ByKind, near: bool) -> str:
    """Names the stored work, so that it is reused only for the same files, read in the same way."""
    digest = hashlib.sha256(ascii((options, near, reading_rules(), len(corpora.train))).encode())
    for corpus in [*corpora.train, *corpora.eval]:
        versions = [file.version for file in corpus.plan.files]
        digest.update(
            ascii(
                (
                    corpus.source.name,
                    corpus.source.kind,
                    listing_digest(corpus.plan.files),
                    versions,
                    corpus.selection and corpus.selection.key,
                )
            ).encode()
        )
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _units(
    corpora: Sequence[Corpus],
    options: _ByKind,
    config: Config,
    folder: Path,
    near: bool,
    eval_hashes: Path | None,
) -> list[Unit]:
    units: list[Unit] = []
    for corpus in corpora:
        plan, own = corpus.plan, corpus.reading(options[corpus.source.kind], config.data)
        source = Source(corpus.source.name, corpus.root, own, plan.piece_bytes)
        for first in range(0, len(plan), UNIT_PIECES):
            pieces = [plan.piece(index) for index in range(first, min(first + UNIT_PIECES, len(plan)))]
            units.append(Unit(source, pieces, folder / f"{len(units):07d}.npy", near, eval_hashes))
    return units


def _eval_hashes(
    corpora: Sequence[Corpus], options: _ByKind, config: Config, folder: Path, console: Console
) -> Path | None:
    path, found = folder / "eval.npy", []
    if not corpora or path.exists():
        return path if corpora else None
    for corpus in corpora:
        plan, own = corpus.plan, corpus.reading(options[corpus.source.kind], config.data)
        reader = PieceReader(corpus.root, own, plan.piece_bytes, console.progress)
        for index in range(len(plan)):
            console.progress("reading data.eval", index / len(plan))
            texts = [each for each in reader.records(plan.piece(index)) if isinstance(each, Text)]
            found.append(overlap_hashes(texts, by_words=not own.parser))
            if sum(map(len, found)) > _MAX_EVAL_HASHES:
                raise InputError(
                    f"data.eval has over {_MAX_EVAL_HASHES:,} words",
                    "name a smaller part of it, or leave it out",
                )
    if not len(hashes := np.unique(np.concatenate(found))):
        raise InputError("data.eval has no readable text", "check its files, or leave it out")
    with atomic.new_file(path) as temporary, temporary.open("wb") as file:
        np.save(file, hashes)
    return path


def _remove_work(work: Path) -> None:
    """A folder of that name may have been there before, with the user's files in it."""
    for folder in list(work.glob("[0-9a-f]" * _DIGEST_LENGTH)):
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        (work / _LOCK).unlink(missing_ok=True)
        work.rmdir()


def _write_list(
    units: Sequence[Unit],
    corpora: Sequence[Corpus],
    config: Config,
    preference: Preference,
    to: Path,
    folder: Path,
    console: Console,
) -> dict[str, Any]:
    counts = Counts()
    for unit in units:
        counts.add(unit.counts())
    report.check_bad_share("data.train", counts, config.data.max_bad_fraction)
    matches = Matches(units, folder, preference, console.progress)
    # A list may name millions of files, and a plan searches its names one by one.
    names = [(each.root, set(each.plan.files.names).__contains__) for each in corpora if len(corpora) > 1]
    entries = Entries(matches, _SHOWN, file_namer(names), console.progress)
    sources = {corpus.source.name: listing_digest(corpus.plan.files) for corpus in corpora}
    header = {
        "settings": drop_list_settings(config.data),
        "sources": sources,
        "extraction": library_versions(),
    }
    write_drop_list(to, header, entries)
    totals = {name: matches.totals(reason) for name, reason in _REASONS.items()}
    return {
        "texts": matches.texts,
        **{name: number for name, (number, _) in totals.items()},
        "bytes": counts.text_bytes,
        "dropped_bytes": sum(size for _, size in totals.values()),
        "groups": [{"copies": copies, **_shown(text)} for copies, text in matches.largest_groups(_SHOWN)],
        "paragraphs": entries.paragraphs,
        "paragraph_bytes": entries.paragraph_bytes,
        "most_repeated": entries.most_repeated,
        "overlapping": list(map(_shown, matches.overlapping(_SHOWN))),
        "rejected": counts.rejected,
        "warnings": list(report.warnings_for(counts).values()),
    }


def _shown(text: Text) -> dict[str, str]:
    return {"file": text.file, "text": phrases.beginning(text.content, 70)}


def _describe(found: dict[str, Any], near: bool, has_eval: bool) -> list[tuple[str, str | None]]:
    def line(each: dict[str, Any]) -> str:
        return phrases.one_line(f"{each.get('place', each['file'])}: {each['text']}")

    near_copies = f"{found['near_copies']:,} near" if near else "near copies were not looked for"
    dropped = found["dropped_bytes"] + found["paragraph_bytes"]
    share = dropped / max(1, found["bytes"])
    paragraphs = [
        f"{found['paragraphs']:,} repeated",
        *(f"{each['copies']:,} more of {line(each)}" for each in found["most_repeated"]),
    ]
    overlaps = [
        f"{phrases.count(found['eval_overlaps'], 'text')} overlap data.eval",
        *map(line, found["overlapping"]),
    ]
    return [
        (
            "texts",
            f"{found['texts']:,}, of {phrases.size(found['bytes'])}, in {phrases.duration(found['seconds'])}",
        ),
        ("copies", f"{found['exact_copies']:,} exact, {near_copies}"),
        ("most copied", "\n".join(f"{each['copies']:,} more of {line(each)}" for each in found["groups"])),
        ("paragraphs", "\n".join(paragraphs) if near else None),
        ("evaluation", "\n".join(overlaps) if has_eval else None),
        (
            "dropped",
            f"{'about ' * bool(found['paragraphs'])}{phrases.size(dropped)}, {share:.1%} of the text",
        ),
    ]
