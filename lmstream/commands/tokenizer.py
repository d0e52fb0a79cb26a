"""`tokenizer train`: trains a tokenizer on a sample of the corpus, and compares it with the base model's."""

import time
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lmstream import atomic, disk, phrases
from lmstream.config import dotted
from lmstream.config.schema import Config
from lmstream.config.values import size_bytes
from lmstream.corpus.records import BadText, ReadOptions, Record, Text
from lmstream.corpus.sampling import sample_passages
from lmstream.data import report
from lmstream.data.corpora import Corpus, check_outside_corpus, describe_corpora
from lmstream.data.counts import Counts
from lmstream.errors import InputError, LmstreamError
from lmstream.model.load_errors import silence_libraries
from lmstream.run.console import Console
from lmstream.run.describe import table
from lmstream.tokenizer.files import LoadedTokenizer, write_files
from lmstream.tokenizer.load import NoTokenizerError, load_tokenizer
from lmstream.tokenizer.train import SpecialTokenLayout, train_bpe, train_sentencepiece

_KINDS = {"bpe": train_bpe, "sentencepiece": train_sentencepiece}
_DEFAULT_SIZE = 32_000
_MIN_SAMPLE_BYTES = 100_000
_HELD_OUT_SHARE = 0.05
_HELD_OUT_BYTES = 1_000_000


def train_tokenizer(
    settings: dotted.Settings, to: Path, kind: str, size: int | None, sample: str, console: Console
) -> dict[str, Any]:
    config = dotted.build({"run": ".", "model.name": "."} | settings)
    if kind not in _KINDS:
        raise InputError(f"--kind cannot be {kind}", f"choose {' or '.join(_KINDS)}")
    if (sample_bytes := size_bytes(sample)) < _MIN_SAMPLE_BYTES:
        raise InputError(f"--sample cannot be {sample}", "give a size of 100kB or more, such as 200MB")
    find_corpora = partial(Corpus.find_all, on_progress=console.progress, data=config.data)
    corpora = find_corpora("data.train", config.data.train)
    to = disk.new_folder_path(to)
    check_outside_corpus(to, corpora, "where its files would be read as text")
    silence_libraries(download_bars=False)
    # Ignore model.tokenizer: in a settings file shared with `train`, it names the tokenizer being made.
    base = _base_tokenizer(config.model.name, console) if "model.name" in settings else None
    size = size or (len(base.pretrained) if base else _DEFAULT_SIZE)

    started, warnings = time.monotonic(), list[str]()
    passages = _sample(corpora, config, sample_bytes, warnings, console)
    if config.data.eval:
        evaluation = find_corpora("data.eval", config.data.eval)
        held_out = _sample(evaluation, config, _HELD_OUT_BYTES, warnings, console)
    else:
        passages, held_out = _hold_out(passages)
    console.info(f"learning {size:,} tokens from {phrases.size(_bytes_in(passages))} of text")
    layout = SpecialTokenLayout.of(base.pretrained) if base else SpecialTokenLayout()
    learned = _KINDS[kind](passages, size, layout)
    _write(learned, to)
    if len(learned.pretrained) < size:
        warnings.append(
            f"the sample gave only {len(learned.pretrained):,} of the {size:,} tokens:"
            " add text, or raise --sample"
        )
    report = {
        "path": str(to),
        "kind": kind,
        "size": len(learned.pretrained),
        "sample_bytes": _bytes_in(passages),
        "held_out_bytes": _bytes_in(held_out),
        **_measure(learned, held_out),
        "base": base
        and {"name": config.model.name, "size": len(base.pretrained), **_measure(base, held_out)},
        "seconds": time.monotonic() - started,
        "warnings": warnings,
    }
    console.info(_describe(report, corpora))
    for warning in warnings:
        console.warn(warning)
    return report


def _base_tokenizer(name: str, console: Console) -> LoadedTokenizer | None:
    try:
        return load_tokenizer(name)
    except NoTokenizerError:
        console.warn(f"{name} has no tokenizer to compare with")
        return None


def _sample(
    corpora: Sequence[Corpus], config: Config, size: int, warnings: list[str], console: Console
) -> list[str]:
    """Samples about `size` bytes of text, divided among the sources of a mix by their weights."""
    data, passages = config.data, list[str]()
    options = ReadOptions(data.text_field, data.split, data.encoding, version=data.version)
    for corpus in corpora:
        share = int(size * corpus.source.weight / sum(each.source.weight for each in corpora))
        counts = Counts()
        count = partial(_count_record, counts)
        passages += sample_passages(
            corpus.plan,
            corpus.root,
            corpus.reading(options, data),
            share,
            config.seed,
            count,
            console.progress,
        )
        counts = counts.trimmed()
        report.check_bad_share(corpus.place, counts, data.max_bad_fraction)
        warnings += [*corpus.warnings(), *report.warnings_for(counts).values()]
    if not any(passage.strip() for passage in passages):
        raise InputError(
            f"{', '.join(corpus.place for corpus in corpora)} has no readable text",
            *warnings,
            "name files of raw text: prepared shards hold only ids",
        )
    return passages


def _count_record(counts: Counts, record: Record) -> None:
    if isinstance(record, Text):
        counts.texts += 1
        counts.text_bytes += len(record.content.encode())
    elif isinstance(record, BadText):
        counts.reject_bad(record)


def _hold_out(passages: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits the passages into (training, held out) by content, so that a duplicate is never in both."""
    share = min(_HELD_OUT_SHARE, _HELD_OUT_BYTES / _bytes_in(passages))
    distinct = sorted(dict.fromkeys(passages), key=lambda passage: zlib.crc32(passage.encode()))
    if len(distinct) < 2:
        raise InputError(
            f"{phrases.size(_bytes_in(distinct))} of text is too little to learn a tokenizer from",
            "add text to data.train",
        )
    held_out = distinct[: max(1, int(share * len(distinct)))]
    taken = set(held_out)
    return [passage for passage in passages if passage not in taken], held_out


def _measure(tokenizer: LoadedTokenizer, passages: list[str]) -> dict[str, Any]:
    pretrained = tokenizer.pretrained
    ids = pretrained(passages, add_special_tokens=False)["input_ids"]
    tokens = sum(map(len, ids))
    return {
        "tokens_per_word": tokens / max(1, sum(len(passage.split()) for passage in passages)),
        "bytes_per_token": _bytes_in(passages) / max(1, tokens),
        "lossless": pretrained.batch_decode(ids, clean_up_tokenization_spaces=False) == passages,
    }


def _write(tokenizer: LoadedTokenizer, to: Path) -> None:
    try:
        with atomic.new_folder(to) as folder:
            write_files(tokenizer.files, folder)
    except OSError as error:
        raise LmstreamError(
            f"cannot write {to}: {error.strerror}", "check the space and permissions there, and run again"
        ) from None


def _describe(report: dict[str, Any], corpora: Sequence[Corpus]) -> str:
    def figures(of: dict[str, Any]) -> str:
        return (
            f"{of['tokens_per_word']:.2f} tokens a word, {of['bytes_per_token']:.2f} bytes a token,"
            f" {'lossless' if of['lossless'] else 'not lossless'}; {of['size']:,} tokens"
        )

    base = report["base"]
    learned, measured = (phrases.size(report[name]) for name in ("sample_bytes", "held_out_bytes"))
    return table(
        ("corpus", describe_corpora(corpora)),
        ("sample", f"{learned} learned from; measured on another {measured}"),
        ("new", f"{figures(report)} of {report['kind']}"),
        ("base", base and f"{figures(base)} of {base['name']}"),
        ("gain", base and f"{report['bytes_per_token'] / base['bytes_per_token']:.2f}× the text in a block"),
        ("next", f"train with model.tokenizer={report['path']}"),
    )


def _bytes_in(passages: Sequence[str]) -> int:
    return sum(len(passage.encode()) for passage in passages)
