"""`prepare`: tokenizes the whole corpus now, or a part of it, and reports on it."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmstream import disk, phrases
from lmstream.commands.cache import open_cache
from lmstream.commands.corpora import Corpus, describe_corpora
from lmstream.commands.pipeline import open_builder
from lmstream.commands.tasks import settle_task
from lmstream.config.schema import Config
from lmstream.corpus.files import describe_left_out
from lmstream.errors import InputError, LmstreamError
from lmstream.model.blueprint import load_blueprint
from lmstream.model.loading import quieten_libraries
from lmstream.run.console import Console
from lmstream.run.report import table
from lmstream.stream import advice
from lmstream.stream.builder import ShardBuilder
from lmstream.stream.counts import TRUNCATED, Counts
from lmstream.stream.portable import write_portable
from lmstream.stream.shard import Shard
from lmstream.stream.survey import every_shard
from lmstream.tasks.supervised import Supervised

_PROBLEMS_SAID = 200


def prepare(
    config: Config, console: Console, part: str | None = None, to: Path | None = None
) -> dict[str, Any]:
    share = _parse_part(part)
    to = to and to.expanduser().resolve()
    if to and not disk.can_write(to):
        raise InputError(f"cannot write to {to}", "give --to a place where you may make a folder")
    corpora = Corpus.find_all("data.train", config.data.train, console.watch)
    if to and any(
        Path(os.path.realpath(entry)) in [to, *to.parents] for corpus in corpora for entry in corpus.entries
    ):
        raise InputError(
            f"{to} lies within data.train, which would then hold its text twice", "name a folder outside it"
        )
    quieten_libraries(download_bars=console.is_terminal)
    blueprint, total = load_blueprint(config.model.name, config.model.tokenizer), Counts()
    config, task = settle_task(config, blueprint, corpora, console.watch)
    paths: list[Path] = []
    started = time.monotonic()
    for corpus in corpora:
        folder = to / corpus.source.name if to and len(corpora) > 1 else to
        with open_builder(corpus, task, config.data, console.watch) as builder:
            paths += _prepare(
                builder, share, folder, counts := Counts(), config.data.max_bad_fraction, console
            )
        total.add(counts)
    seconds = time.monotonic() - started
    warnings = [
        *(each for corpus in corpora for each in corpus.warnings()),
        *advice.warnings_for(total).values(),
    ]
    if not to and (evicted := sum(not path.exists() for path in paths)):
        limit = phrases.size(open_cache(config.data).limit)
        warnings.append(
            f"{evicted:,} of the shards did not fit the cache's {limit}: raise data.cache_size, or use --to"
        )
    left_out = [line for corpus in corpora for line in describe_left_out(corpus.left_out)]
    console.say(
        table(
            ("corpus", describe_corpora(corpora)),
            ("left out", "\n".join(left_out)),
            ("texts", advice.describe_counts(total)),
            (
                "tokens",
                f"{total.tokens:,}, in blocks of {task.block_size:,}; {_tokens_per_byte(total):.3f} a byte",
            ),
            ("lengths", advice.describe_lengths(total, joined=not isinstance(task, Supervised))),
            ("shards", f"{len(paths):,} in {to or 'the cache'}, in {phrases.duration(seconds)}"),
        )
    )
    for warning in warnings:
        console.warn(warning)
    return {
        "files": sum(len(corpus.plan.files) for corpus in corpora) - total.binary_files * (not part),
        "left_out_files": sum(len(names) for each in corpora for names in each.left_out.values())
        + total.binary_files,
        "left_out": [*left_out, *total.binaries],
        "texts": total.texts,
        "rejected_texts": total.rejected_texts,
        "bad_texts": total.bad_texts,
        "rejected": total.rejected,
        "rejected_share": total.rejected_share,
        "noted": total.noted,
        "truncated_texts": total.noted.get(TRUNCATED, 0),
        "truncated_tokens": total.truncated_tokens,
        "tokens": total.tokens,
        "tokens_per_byte": _tokens_per_byte(total),
        "leftover_tokens": total.leftover_tokens,
        "blocks": total.blocks,
        "block_size": task.block_size,
        "lengths": advice.lengths_of(total),
        "seconds": seconds,
        "warnings": warnings,
        "shards": list(map(str, paths)),
    }


def _prepare(
    builder: ShardBuilder,
    part: tuple[int, int],
    to: Path | None,
    counts: Counts,
    max_bad: float,
    console: Console,
) -> list[Path]:
    pieces = range(len(builder.plan) * (part[0] - 1) // part[1], len(builder.plan) * part[0] // part[1])
    cached: list[Path] = []

    def shards() -> Iterator[Shard]:
        said: set[str] = set()
        for shard in every_shard(builder, counts, pieces):
            cached.append(builder.path(pieces[len(cached)]))
            for problem in shard.counts.problems:
                if problem not in said and len(said) < _PROBLEMS_SAID:
                    said.add(problem)
                    console.say(f"skipped {problem}")
            yield shard
        advice.check_bad_share(builder.corpus, counts, max_bad)

    if not to:
        for _ in shards():
            pass
        return cached
    try:
        return write_portable(shards(), builder.encoder.made_with, to, part)
    except OSError as error:
        raise LmstreamError(
            f"cannot write to {to}: {error.strerror}", "make room there, and run again"
        ) from None


def _parse_part(part: str | None) -> tuple[int, int]:
    number, _, total = (part or "1/1").partition("/")
    if not (number.isdecimal() and total.isdecimal() and 1 <= int(number) <= int(total)):
        raise InputError(
            f"--part cannot be {part}", "write it as 3/16: the third of sixteen, counting from 1"
        )
    return int(number), int(total)


def _tokens_per_byte(counts: Counts) -> float:
    return counts.tokens / max(1, counts.text_bytes)
