"""`prepare`: tokenizes the whole corpus now, and reports on it."""

from typing import Any

from lmstream.commands.corpora import Corpus
from lmstream.commands.pipeline import make_task, open_builder
from lmstream.config.schema import Config
from lmstream.model.blueprint import load_blueprint, quieten_libraries
from lmstream.run.console import Console
from lmstream.run.report import table
from lmstream.stream.advice import describe_counts, warnings_for
from lmstream.stream.counts import Counts
from lmstream.stream.survey import every_shard


def prepare(config: Config, console: Console) -> dict[str, Any]:
    corpus = Corpus.find("data.train", config.data.train)
    quieten_libraries(download_bars=console.is_terminal)
    task, counts = make_task(config, load_blueprint(config.model.name)), Counts()
    with open_builder(corpus, task, config.data, console.watch) as builder:
        shards = [
            str(builder.path(index)) for index, _ in enumerate(every_shard(builder, corpus.name, counts))
        ]
    console.say(
        table(
            ("corpus", corpus.describe()),
            ("texts", describe_counts(counts)),
            ("tokens", f"{counts.tokens:,}, in blocks of {task.block_size:,}"),
            ("shards", f"{len(shards):,} in the cache"),
        )
    )
    warnings = [*corpus.warnings(), *warnings_for(counts).values()]
    for warning in warnings:
        console.warn(warning)
    return {
        "files": len(corpus.plan.files),
        "left_out_files": len(corpus.left_out),
        "texts": counts.texts,
        "rejected_texts": counts.rejected_texts,
        "rejected": counts.rejected,
        "rejected_share": counts.rejected_share,
        "tokens": counts.tokens,
        "leftover_tokens": counts.leftover_tokens,
        "blocks": counts.blocks,
        "block_size": task.block_size,
        "warnings": warnings,
        "shards": shards,
    }
