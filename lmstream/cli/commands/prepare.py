"""`prepare`: tokenizes the whole corpus now, or a part of it, and reports on it."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmstream.base import disk, phrases
from lmstream.base.config import dotted, values
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError, LmstreamError
from lmstream.data import report
from lmstream.data.accounting import ByteAccounts, CopyEstimate
from lmstream.data.builder import ShardBuilder
from lmstream.data.cache import open_cache
from lmstream.data.corpora import Corpora, Corpus, check_outside_corpus, describe_corpora
from lmstream.data.counts import KEPT, TRUNCATED, Counts, ProblemSampler
from lmstream.data.file_names import file_namer
from lmstream.data.files.left_out import describe_left_out
from lmstream.data.files.plan import Piece
from lmstream.data.idle_places import idle_place_warnings
from lmstream.data.key_search import KeyPlace, KeySearch
from lmstream.data.kinds import check_one_kind, with_kinds
from lmstream.data.loader import warnings_by_source
from lmstream.data.portable import write_portable
from lmstream.data.scan import every_shard
from lmstream.data.shard import Shard
from lmstream.data.texts.records import Reason
from lmstream.engine.build import model_spec_for
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.tasks.build import resolve_task
from lmstream.engine.tasks.encoder import TextEncoder
from lmstream.engine.tasks.mixed_encoder import encoder_of
from lmstream.engine.tasks.packing import wasted_share
from lmstream.engine.tasks.whole_texts import WholeTextEncoder
from lmstream.run.console import Console
from lmstream.run.describe import table
from lmstream.training.start.corpus_profile import CorpusProfile, left_out_bytes
from lmstream.training.start.data_pipeline import open_builder

_BINARY = "binary"
_KEYS_SHOWN = 20


@dataclass
class _Tally:
    """What `Counts` keeps in full only for one piece."""

    stored: ByteAccounts = field(default_factory=ByteAccounts)
    documents: list[str] = field(default_factory=list)
    copies: CopyEstimate = field(default_factory=CopyEstimate)
    keys: list[KeyPlace] = field(default_factory=list)

    def add(self, counts: Counts, piece: Piece) -> None:
        self.stored.add(piece, counts.stored_by_outcome)
        self.documents += counts.documents
        self.copies.add(counts.text_hashes)


def prepare(
    config: Config, console: Console, part: str | None = None, to: Path | None = None, show: int = 0
) -> dict[str, Any]:
    part_of = values.part_of(part)
    to = to and to.expanduser().resolve()
    if to and not disk.can_write(to):
        raise InputError(f"cannot write to {to}", "give --to a place where you may make a folder")
    corpora = Corpus.find_all("data.train", config.data.train, console.progress, data=config.data)
    config, found = with_kinds(config, Corpora(corpora, []), console.progress)
    corpora = found.train
    if to:
        check_outside_corpus(to, corpora, "which would then hold its text twice")
    silence_libraries(download_bars=console.is_terminal)
    spec, total = model_spec_for(config), Counts()
    task, resolved = resolve_task(config, spec, corpora, console.progress)
    config = dotted.with_changes(config, resolved)
    paths: list[Path] = []
    left_out: dict[str, list[str]] = {}
    counted: list[Counts] = []
    started, tally = time.monotonic(), _Tally()
    file_name = file_namer([(corpus.root, corpus.plan.has_file) for corpus in corpora])
    idle: list[str] = []
    for corpus in corpora:
        folder = to / corpus.source.name if to and len(corpora) > 1 else to
        with (
            open_builder(corpus, task.encoder, config.data, console.progress) as builder,
            closing(KeySearch(builder, file_name)) as key_search,
        ):
            shards, counts, binaries = _tokenize(
                builder, key_search, part_of, folder, config.data.max_bad_fraction, tally, console
            )
            if part_of[0] == 1:  # one job of an array does this for all
                idle += idle_place_warnings(corpus.choice.drop, [builder], console.progress, math.inf)
        paths += shards
        total.add(counts)
        counted.append(counts)
        for reason, names in (corpus.left_out | ({_BINARY: binaries} if binaries else {})).items():
            left_out.setdefault(reason, []).extend(names)
    seconds = time.monotonic() - started
    sources = [corpus.source.name for corpus in corpora]
    warnings = [
        *(each for corpus in corpora for each in corpus.warnings()),
        *warnings_by_source(dict(zip(sources, counted, strict=True))).values(),
        *task.encoder.warnings,
        *idle,
    ]
    if tally.keys:
        warnings.append(_warning_of_keys(tally.keys, config.data.drop))
    if not to and (evicted := sum(not path.exists() for path in paths)):
        limit = phrases.size(open_cache(config.data).limit)
        warnings.append(
            f"{evicted:,} of the shards did not fit the cache's {limit}: raise data.cache_size, or use --to"
        )
    left_out_lines = describe_left_out(left_out, in_full=True)
    lost = sum(corpus.lost_bytes for corpus in corpora)
    lost_share = lost / (lost + sum(corpus.plan.size for corpus in corpora))
    encoders = [encoder_of(corpus.source, task.encoder) for corpus in corpora]
    is_joined = any(isinstance(each, TextEncoder) for each in encoders)
    is_packed = any(isinstance(each, WholeTextEncoder) for each in encoders)
    wasted = wasted_share(total, task.block_size) if is_packed else None
    tokens_per_byte = total.tokens / max(1, total.text_bytes)
    samples = bool(show) or not part  # or each job of an array would read outside its part
    profile = CorpusProfile.of(
        corpora, task.encoder, config, console.progress, show, tally.copies.share, samples
    )
    stored = tally.stored.totals()
    accounts: dict[str, Any] = {
        "kept": stored.pop(KEPT, 0),
        "rejected": dict(stored),
        "left_out": left_out_bytes(corpora) if not part else {},
    }
    if binary := accounts["rejected"].pop(Reason.BINARY, 0):
        accounts["left_out"][_BINARY] = binary
    accounts["total"] = (
        accounts["kept"] + sum(accounts["rejected"].values()) + sum(accounts["left_out"].values())
    )
    console.info(
        table(
            ("corpus", describe_corpora(corpora)),
            *profile.describe(),
            ("bytes", _describe_bytes(accounts)),
            ("left out", "\n".join(left_out_lines)),
            ("not read", "\n".join(tally.documents)),
            ("texts", report.describe_counts(total)),
            ("keys", _describe_keys(tally.keys, profile)),
            ("tokens", f"{total.tokens:,}, in blocks of {task.block_size:,}; {tokens_per_byte:.3f} a byte"),
            ("wasted", "" if wasted is None else f"{wasted:.2%} of the blocks' tokens, as padding"),
            ("lengths", report.describe_lengths(total, joined=is_joined)),
            ("shards", f"{len(paths):,} in {to or 'the cache'}, in {phrases.duration(seconds)}"),
        )
    )
    for text in profile.describe_examples():
        console.info(text)
    for warning in warnings:
        console.warn(warning)
    for corpus, counts in zip(corpora, counted, strict=True):  # last, as the report shows what is wrong
        if of_both_kinds := check_one_kind(corpus, config, counts, console.progress):
            console.warn(of_both_kinds)
            warnings.append(of_both_kinds)
        report.check_bad_share(corpus.place, counts, config.data.max_bad_fraction)
    files = sum(len(corpus.plan.files) for corpus in corpora)
    skipped_files = sum(len(names) for corpus in corpora for names in corpus.left_out.values())
    return {
        "files": files if part else files - len(left_out.get(_BINARY, ())),
        "left_out_files": skipped_files + total.binary_files,
        "left_out": [*left_out_lines, *total.binaries],
        "left_out_names": left_out,
        "left_out_share": lost_share + (1 - lost_share) * total.binary_share,
        "texts": total.texts,
        "rejected_texts": total.rejected_texts,
        "bad_texts": total.bad_texts,
        "rejected": total.rejected,
        "rejected_share": total.rejected_share,
        "noted": total.noted,
        "truncated_texts": total.noted.get(TRUNCATED, 0),
        "truncated_tokens": total.truncated_tokens,
        "tokens": total.tokens,
        "tokens_per_byte": tokens_per_byte,
        "leftover_tokens": total.leftover_tokens,
        "wasted_share": wasted,
        "left_out_characters": total.left_out_characters,
        "blocks": total.blocks,
        "block_size": task.block_size,
        "lengths": report.length_histogram(total),
        "seconds": seconds,
        "warnings": warnings,
        "shards": list(map(str, paths)),
        "bytes": accounts,
        "unreadable_documents": tally.documents,
        "keys": [
            {
                "file": text.file,
                "line": text.line,
                "last_line": text.last_line,
                "place": text.place,
                "kind": kind,
            }
            for text, kind in tally.keys
        ],
        **profile.fields(),
    }


def _describe_keys(keys: list[KeyPlace], profile: CorpusProfile) -> str:
    found = f"in {phrases.count(len(keys), 'place')}, listed below" if keys else "none found"
    return found + "; portable shards are not searched" * ("portable" in profile.formats)


def _warning_of_keys(keys: list[KeyPlace], drop: str | None) -> str:
    entries = [f"{each.text.place}: {each.kind}" for each in keys]
    where = f"add these lines to {drop}" if drop else "put these lines into a file, and set data.drop to it"
    return "\n  ".join(
        [
            f"keys or tokens in {phrases.count(len(keys), 'place')}, which a model can learn and give away:",
            *phrases.first_few(entries, _KEYS_SHOWN),
            *["--json lists them all, under `keys`"] * (len(keys) > _KEYS_SHOWN),
            f"to leave them out, {where}; for whole files, set data.exclude",
        ]
    )


def _describe_bytes(accounts: dict[str, Any]) -> str:
    rows = [("kept", accounts["kept"])]
    rows += [(f"rejected as {reason}", size) for reason, size in accounts["rejected"].items()]
    rows += [(f"left out as {reason}", size) for reason, size in accounts["left_out"].items()]
    return "\n".join(
        f"{size:>15,} {size / max(1, accounts['total']):6.1%}  {what}"
        for what, size in [*rows, ("in all", accounts["total"])]
    )


def _tokenize(
    builder: ShardBuilder,
    key_search: KeySearch,
    part: tuple[int, int],
    to: Path | None,
    max_bad: float,
    tally: _Tally,
    console: Console,
) -> tuple[list[Path], Counts, list[str]]:
    """Tokenizes one part of a corpus. Returns the shards, their counts, and the files found to be binary."""
    pieces = range(len(builder.plan) * (part[0] - 1) // part[1], len(builder.plan) * part[0] // part[1])
    counts, cached = Counts(), list[Path]()
    binaries: dict[str, None] = {}

    def shards() -> Iterator[Shard]:
        sampler = ProblemSampler(of_each=1, causes=5)
        for shard in every_shard(builder, counts, pieces):
            index = pieces[len(cached)]
            cached.append(builder.path(index))
            tally.add(shard.counts, builder.plan.piece(index))
            tally.keys += key_search.places_in(index)
            for problem in sampler.take(shard.counts.problems):
                console.info(f"skipped {problem}")
            if named := {problem.rpartition(": ")[0] for problem in shard.counts.binaries}:
                files = (span.file.name for span in builder.plan.piece(index))
                binaries.update((name, None) for name in files if phrases.one_line(name) in named)
            yield shard
        if to:  # bad shards must not be left for another machine to train on
            report.check_bad_share(builder.corpus, counts, max_bad)

    if not to:
        for _ in shards():
            pass
        return cached, counts, list(binaries)
    try:
        return write_portable(shards(), builder.encoder.shard_settings, to, part), counts, list(binaries)
    except OSError as error:
        raise LmstreamError(
            f"cannot write to {to}: {error.strerror}", "make room there, and run again"
        ) from None
