"""`tokenizer train`: a new tokenizer from a sample of the corpus, measured against the base model's."""

import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lmstream import atomic, disk, phrases
from lmstream.config import dotted
from lmstream.config.schema import Config
from lmstream.config.values import size_bytes
from lmstream.corpus.records import BadText, ReadOptions, Record, Text
from lmstream.corpus.sampling import sample_passages
from lmstream.data import report
from lmstream.data.corpora import Corpus, describe_corpora
from lmstream.data.counts import Counts
from lmstream.errors import InputError, LmstreamError
from lmstream.model.load_errors import silence_libraries
from lmstream.run.console import Console
from lmstream.run.report import table
from lmstream.tokenizer.files import LoadedTokenizer, write_files
from lmstream.tokenizer.load import NoTokenizerError, load_tokenizer
from lmstream.tokenizer.train import SpecialTokenLayout, train_bpe, train_sentencepiece

_KINDS = {"bpe": train_bpe, "sentencepiece": train_sentencepiece}
_USUAL_SIZE = 32_000
_SMALLEST_SAMPLE = 100_000
_HELD_OUT_SHARE = 0.05
_HELD_OUT_BYTES = 1_000_000


def train_tokenizer(
    settings: dotted.Settings, to: Path, kind: str, size: int | None, sample: str, console: Console
) -> dict[str, Any]:
    config = dotted.build({"run": ".", "model.name": "."} | settings)
    if kind not in _KINDS:
        raise InputError(f"--kind cannot be {kind}", f"choose {' or '.join(_KINDS)}")
    if (sample_bytes := size_bytes(sample)) < _SMALLEST_SAMPLE:
        raise InputError(f"--sample cannot be {sample}", "give a size of 100kB or more, such as 200MB")
    corpora = Corpus.find_all("data.train", config.data.train, console.progress, version=config.data.version)
    to = _destination(to, corpora)
    silence_libraries(download_bars=False)
    # Not model.tokenizer: in a file that serves both commands, that is the one about to be made.
    base = _base_tokenizer(config.model.name, console) if "model.name" in settings else None
    size = size or (len(base.pretrained) if base else _USUAL_SIZE)

    started, warnings = time.monotonic(), list[str]()
    passages = _draw(corpora, config, sample_bytes, warnings, console)
    if config.data.eval:
        evaluation = Corpus.find_all(
            "data.eval", config.data.eval, console.progress, version=config.data.version
        )
        held_out = _draw(evaluation, config, _HELD_OUT_BYTES, warnings, console)
    else:
        passages, held_out = _hold_out(passages)
    console.info(f"learning {size:,} tokens from {phrases.size(_bytes_in(passages))} of text")
    learned = _KINDS[kind](
        passages, size, SpecialTokenLayout.of(base.pretrained) if base else SpecialTokenLayout()
    )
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


def _destination(to: Path, corpora: Sequence[Corpus]) -> Path:
    to = disk.new_folder_path(to)
    if any(Path(entry).resolve() in [to, *to.parents] for corpus in corpora for entry in corpus.entries):
        raise InputError(
            f"{to} lies within data.train, where its files would be read as text", "name a folder outside it"
        )
    return to


def _base_tokenizer(name: str, console: Console) -> LoadedTokenizer | None:
    try:
        return load_tokenizer(name)
    except NoTokenizerError:
        console.warn(f"{name} has no tokenizer to compare with")
        return None


def _draw(
    corpora: Sequence[Corpus], config: Config, size: int, warnings: list[str], console: Console
) -> list[str]:
    """The sources of a mix share the sample by their weights."""
    passages, total = list[str](), sum(corpus.source.weight for corpus in corpora)
    for corpus in corpora:
        share = int(size * corpus.source.weight / total)
        passages += _draw_from(corpus, config, share, warnings, console)
    if not any(passage.strip() for passage in passages):
        raise InputError(
            f"{', '.join(corpus.place for corpus in corpora)} has no readable text",
            *warnings,
            "name files of raw text: prepared shards hold only ids",
        )
    return passages


def _draw_from(
    corpus: Corpus, config: Config, size: int, warnings: list[str], console: Console
) -> Iterator[str]:
    counts, data = Counts(), config.data

    def count(record: Record) -> None:
        if isinstance(record, Text):
            counts.texts += 1
            counts.text_bytes += len(record.content.encode())
        elif isinstance(record, BadText):
            counts.reject_bad(record)

    reading = ReadOptions(data.text_field, data.split, data.encoding, version=data.version)
    yield from sample_passages(corpus.plan, corpus.root, reading, size, config.seed, count, console.progress)
    total = counts.trimmed()
    report.check_bad_share(corpus.place, total, data.max_bad_fraction)
    warnings += [*corpus.warnings(), *report.warnings_for(total).values()]


def _hold_out(passages: Sequence[str]) -> tuple[list[str], list[str]]:
    """By content, so that a passage that occurs twice is not on both sides."""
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
