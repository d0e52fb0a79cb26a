"""`tokenizer train`: trains a tokenizer on a sample of the corpus, and compares it with the base model's."""

import time
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lmstream.base import atomic, disk, phrases
from lmstream.base.config import dotted
from lmstream.base.config.values import size_bytes
from lmstream.base.errors import InputError, LmstreamError
from lmstream.data.corpora import Corpus, check_outside_corpus, describe_corpora
from lmstream.data.documents.scripts import find_words
from lmstream.data.passages import sample_corpora
from lmstream.data.tokenizer.extend import check_extendable, extend_bpe
from lmstream.data.tokenizer.files import LoadedTokenizer, write_files
from lmstream.data.tokenizer.load import NoTokenizerError, load_tokenizer
from lmstream.data.tokenizer.train import SpecialTokenLayout, train_bpe, train_sentencepiece
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.run.console import Console
from lmstream.run.describe import table

_KINDS = {"bpe": train_bpe, "sentencepiece": train_sentencepiece}
_DEFAULT_SIZE, _DEFAULT_EXTENSION = 32_000, 8000
_MIN_SAMPLE_BYTES = 100_000
_HELD_OUT_SHARE = 0.05
_HELD_OUT_BYTES = 1_000_000


def train_tokenizer(
    settings: dotted.Settings,
    to: Path,
    kind: str,
    size: int | None,
    sample: str,
    console: Console,
    extend: bool = False,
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
    if extend:
        size = _extended_size(base, size, kind)
    size = size or (len(base.pretrained) if base else _DEFAULT_SIZE)

    started, warnings = time.monotonic(), list[str]()
    draw = partial(
        sample_corpora, data=config.data, seed=config.seed, warnings=warnings, on_progress=console.progress
    )
    passages = draw(corpora, size=sample_bytes)
    if config.data.eval:
        evaluation = find_corpora("data.eval", config.data.eval)
        held_out = draw(evaluation, size=_HELD_OUT_BYTES)
    else:
        passages, held_out = _hold_out(passages)
    new = size - len(base.pretrained) if base and extend else size
    console.info(f"learning {new:,} tokens from {phrases.size(_bytes_in(passages))} of text")
    layout = SpecialTokenLayout.of(base.pretrained) if base else SpecialTokenLayout()
    learned = extend_bpe(base, passages, size) if base and extend else _KINDS[kind](passages, size, layout)
    _write(learned, to)
    if len(learned.pretrained) < size:
        warnings.append(
            f"the sample gave only {len(learned.pretrained):,} of the {size:,} tokens:"
            " add text, or raise --sample"
        )
    report = {
        "path": str(to),
        "kind": kind,
        "extended": extend,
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


def _extended_size(base: LoadedTokenizer | None, size: int | None, kind: str) -> int:
    if not base:
        raise InputError("--extend needs a model's tokenizer to add to", "set model.name")
    if kind != "bpe":
        raise InputError(f"--extend adds BPE merges, so --kind cannot be {kind}", "leave --kind out")
    check_extendable(base)
    known = len(base.pretrained)
    if size and size <= known:
        raise InputError(
            f"--size is {size:,}, and the model has {known:,} tokens already",
            f"give the size with the new ones, as in --size {known + _DEFAULT_EXTENSION}",
        )
    return size or known + _DEFAULT_EXTENSION


def _base_tokenizer(name: str, console: Console) -> LoadedTokenizer | None:
    try:
        return load_tokenizer(name)
    except NoTokenizerError:
        console.warn(f"{name} has no tokenizer to compare with")
        return None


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
        "tokens_per_word": tokens / max(1, sum(1 for passage in passages for _ in find_words(passage))),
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
