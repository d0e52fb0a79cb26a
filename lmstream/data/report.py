"""Turns `Counts` into summaries, warnings and errors that name the setting that would keep more text."""

from typing import Any

import numpy as np

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.data import target_counts
from lmstream.data.counts import REPAIRED, SHORT, TOO_LONG, TRUNCATED, UNCOVERED, Counts, describe_problems
from lmstream.data.documents import kinds
from lmstream.data.files.left_out import NOT_SOURCE
from lmstream.data.texts.records import Reason

_LOSS_TOPICS = ("rejected", "unreadable", "binary", "doubtful", "left over")
TOPICS = (*_LOSS_TOPICS, "not source", TRUNCATED, REPAIRED, UNCOVERED, *target_counts.TOPICS)

_REMEDIES = {
    SHORT: "set data.short_texts=pack in a new run to keep it, or for source code data.packing=whole",
    TOO_LONG: "raise data.block_size in a new run to keep it",
}
_REMARKS = {
    TRUNCATED: "a larger data.block_size keeps more",
    REPAIRED: "each was moved to the only place where its text occurs",
    UNCOVERED: "a larger data.overlap would teach them",
}
_WARN_ABOVE_SHARE = 0.05
_FILES_SHOWN = 5
_BAR_WIDTH = 20


def describe_counts(counts: Counts) -> str:
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in counts.rejected.items())
    noted = ", ".join(f"{number:,} {remark}" for remark, number in counts.noted.items())
    margins = (
        f"; {phrases.count(counts.left_out_characters, 'character')} of documents left out, such as menus"
    )
    return (
        f"{phrases.count(counts.texts, 'text')} kept{f' ({noted})' if noted else ''},"
        f" {counts.rejected_texts:,} rejected"
        f"{f' ({reasons})' if reasons else ''}; {phrases.count(counts.blocks, 'block')},"
        f" {phrases.count(counts.leftover_tokens, 'token')} left over"
        f"{margins if counts.left_out_characters else ''}"
    )


def warnings_for(counts: Counts) -> dict[str, str]:
    """Returns warnings by topic, so that a later warning replaces an earlier one on the same topic."""
    warnings = target_counts.warnings_for(counts)
    if counts.lost_share > _WARN_ABOVE_SHARE:
        reason = max(counts.lost_bytes, key=counts.lost_bytes.__getitem__)
        share, remedy = counts.lost_share, _REMEDIES.get(reason, "correct the files")
        warnings["rejected"] = f"{share:.0%} of the text is rejected, most as {reason}: {remedy}"
    if counts.problems:
        only_documents = sum(counts.rejected.get(each, 0) for each in kinds.REASONS) == counts.skipped_texts
        skipped = (
            f"{phrases.count(counts.skipped_texts, 'document' if only_documents else 'bad text')} skipped:"
        )
        warnings["unreadable"] = "\n  ".join([skipped, *problems_of(counts)])
    if counts.blocks and (share := counts.leftover_tokens / max(1, counts.tokens)) > _WARN_ABOVE_SHARE:
        warnings["left over"] = (
            f"{share:.0%} of the tokens are left over after the last whole block of a piece:"
            " a lower data.block_size keeps more"
        )
    for remark, number in counts.noted.items():
        if remark in target_counts.REMARKS:
            continue
        lost = f", losing {phrases.count(counts.truncated_tokens, 'token')}" if remark == TRUNCATED else ""
        texts = phrases.count(counts.texts, "text")
        warnings[remark] = f"{number:,} of {texts} {remark}{lost}: {_REMARKS[remark]}"
    if counts.binaries:
        # A large file is counted only in its first piece, which may not be among those read.
        files = max(counts.binary_files, len(set(counts.binaries)))
        share_read = f"{phrases.share(counts.binary_share)} of the bytes read"
        left_out = f"{phrases.count(files, 'file')} left out as binary, {share_read}:"
        warnings["binary"] = "\n  ".join([left_out, *_first_of(counts.binaries, files)])
    if not_source := {why: counts.rejected[why] for why in NOT_SOURCE if why in counts.rejected}:
        numbers = ", ".join(f"{number:,} as {reason}" for reason, number in not_source.items())
        examples = _first_of(counts.not_source, sum(not_source.values()))
        remedy = "to read one of them, name the file, or a glob with its ending"
        warnings["not source"] = "\n  ".join([f"source files left out, {numbers}:", *examples, remedy])
    if counts.doubts:
        misread = f"{phrases.count(counts.doubtful_files, 'file')} perhaps misread:"
        warnings["doubtful"] = "\n  ".join([misread, *_first_of(counts.doubts, counts.doubtful_files)])
    return warnings


def problems_of(counts: Counts) -> list[str]:
    """Lists a few examples of each cause of bad texts, and how many more there are."""
    return describe_problems(counts.problems, counts.causes, counts.skipped_texts)


def _first_of(examples: list[str], total: int) -> list[str]:
    shown = list(dict.fromkeys(examples))[:_FILES_SHOWN]
    return shown + [f"and {total - len(shown):,} more"] * (total > len(shown))


def check_bad_share(corpus: str, counts: Counts, most: float) -> None:
    if counts.bad_share > most:
        raise InputError(
            f"{counts.bad_share:.1%} of the text read from {corpus} is bad, over the {most:.1%} allowed",
            *problems_of(counts),
            "correct those, or raise data.max_bad_fraction to skip them",
        )


def check_labels(corpus: str, counts: Counts) -> None:
    """Raises on labels outside the head. Skipping them would hide a class, or flatter an evaluation."""
    if number := counts.rejected.get(Reason.UNKNOWN_LABEL):
        raise InputError(
            f"{corpus} has {phrases.count(number, 'record')} with a label outside the model's head",
            *counts.stray_labels,
            "correct the file or data.label_field, or list every label in data.labels for a new run",
        )


def length_histogram(counts: Counts) -> list[dict[str, Any]]:
    """For each power of two: the texts of that length, and the share of tokens kept at that block size."""
    tokens = {int(length): number for length, number in counts.tokens_by_length.items()}
    total = sum(tokens.values())
    return [
        {
            "from_tokens": length,
            "texts": counts.texts_by_length[str(length)],
            "block_size_keeps": sum(number for other, number in tokens.items() if other >= length) / total,
        }
        for length in sorted(tokens)
        if total
    ]


def describe_lengths(counts: Counts, joined: bool = True) -> str:
    """Draws the length histogram. Texts that are `joined` must fill a block; others must fit into one."""
    rows = length_histogram(counts)
    texts = [row["texts"] for row in rows]
    most, fitting = max([1, *texts]), (np.cumsum(texts) - texts) / max(1, sum(texts))
    heading = "tokens kept at that block size" if joined else "texts shorter than that"
    lines = [f"{'from':>9} {'texts':>11} {'':{_BAR_WIDTH}} {heading}"]
    for row, shorter in zip(rows, fitting, strict=True):
        bar = "#" * -(-_BAR_WIDTH * row["texts"] // most)
        share = row["block_size_keeps"] if joined else shorter
        lines.append(f"{row['from_tokens']:>9,} {row['texts']:>11,} {bar:{_BAR_WIDTH}} {share:.0%}")
    return "\n".join(lines)


def no_blocks_error(corpus: str, counts: Counts, block_size: int, read: int, size: int) -> InputError:
    """Returns the error that explains why `read` of the corpus's `size` bytes gave no block."""
    extent = "" if read == size else f" in {phrases.size(read)} of its {phrases.size(size)}"
    texts = f"{phrases.count(counts.texts + counts.rejected_texts, 'text')} read{extent}"
    block = f"one block ({block_size:,} tokens)"
    if counts.texts:
        return InputError(
            f"{corpus} is too small for {block}",
            f"{texts}, with {phrases.count(counts.tokens, 'token')} kept",
            *problems_of(counts),
            "add text, or lower data.block_size",
        )
    if not counts.short_lengths:
        binaries = _first_of(counts.binaries, counts.binary_files)
        remedy = dict.fromkeys(NOT_SOURCE, "name a file to read it")
        chosen = [
            f"{number:,} {reason}: {remedy.get(reason, 'choose more widely')}"
            for reason, number in counts.rejected.items()
            if reason in Reason.CHOSEN
        ]
        cause = [*chosen, *problems_of(counts)] or binaries or ["all of them are empty: add text"]
        return InputError(f"{corpus} has no readable text", texts, *cause)
    lengths = np.repeat([int(length) for length in counts.short_lengths], list(counts.short_lengths.values()))
    median = int(np.median(lengths))
    smaller = max(2, 1 << (median.bit_length() - 1))
    can_pack = lengths.sum() >= block_size
    remedies = ["set data.short_texts=pack to join short texts" if can_pack else "add text"]
    if kept := float(np.mean(lengths >= smaller)):
        remedies.append(f"set data.block_size={smaller} to keep {kept:.0%} of them")
    return InputError(
        f"no text in {corpus} is as long as {block}",
        f"{texts}; the longest has {phrases.count(int(lengths.max()), 'token')}, the median {median:,}",
        *problems_of(counts),
        ", or ".join(remedies),
        "for source code, set data.packing=whole, which keeps short files and does not cut them",
    )
