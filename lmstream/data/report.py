"""What the counts mean, and which setting would keep more of the text."""

from typing import Any

import numpy as np

from lmstream import phrases
from lmstream.corpus.records import UNKNOWN_LABEL
from lmstream.data import target_counts
from lmstream.data.counts import (
    MISPLACED,
    NO_REPLY,
    REPAIRED,
    SHORT,
    TRUNCATED,
    UNCOVERED,
    Counts,
    describe_problems,
)
from lmstream.errors import InputError

_LOSSES = ("rejected", "unreadable", "binary", "doubtful", "left over")
TOPICS = (*_LOSSES, TRUNCATED, REPAIRED, UNCOVERED, *target_counts.TOPICS)

_REMEDIES = {
    SHORT: "set data.short_texts=pack in a new run to keep it",
    NO_REPLY: "raise data.block_size in a new run to keep it",
}
_REMARKS = {
    TRUNCATED: "a larger data.block_size keeps more",
    REPAIRED: "each was moved to the only place where its text occurs",
    UNCOVERED: "a larger data.overlap would teach them",
}
_SMALL_SHARE = 0.05
_FILES_SHOWN = 5
_BAR = 20


def describe_counts(counts: Counts) -> str:
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in counts.rejected.items())
    noted = ", ".join(f"{number:,} {remark}" for remark, number in counts.noted.items())
    return (
        f"{phrases.count(counts.texts, 'text')} kept{f' ({noted})' if noted else ''},"
        f" {counts.rejected_texts:,} rejected"
        f"{f' ({reasons})' if reasons else ''}; {phrases.count(counts.blocks, 'block')},"
        f" {phrases.count(counts.leftover_tokens, 'token')} left over"
    )


def warnings_for(counts: Counts) -> dict[str, str]:
    """Warnings by topic, so that a later one replaces the earlier."""
    warnings = target_counts.warnings_for(counts)
    if counts.rejected_share > _SMALL_SHARE:
        reason = max(counts.rejected_bytes, key=lambda each: counts.rejected_bytes[each])
        remedy = _REMEDIES.get(reason, "correct the files")
        warnings["rejected"] = (
            f"{counts.rejected_share:.0%} of the text is rejected, most as {reason}: {remedy}"
        )
    if counts.problems:
        skipped = f"{phrases.count(_skipped(counts), 'bad text')} skipped:"
        warnings["unreadable"] = "\n  ".join([skipped, *problems_of(counts)])
    if counts.blocks and (share := counts.leftover_tokens / max(1, counts.tokens)) > _SMALL_SHARE:
        warnings["left over"] = (
            f"{share:.0%} of the tokens are left over after the last whole block of a piece:"
            " a lower data.block_size keeps more"
        )
    for remark, number in counts.noted.items():
        if remark in target_counts.REMARKS:
            continue
        lost = f", losing {phrases.count(counts.truncated_tokens, 'token')}" if remark == TRUNCATED else ""
        warnings[remark] = (
            f"{number:,} of {phrases.count(counts.texts, 'text')} {remark}{lost}: {_REMARKS[remark]}"
        )
    if counts.binaries:
        files = max(counts.binary_files, len(set(counts.binaries)))  # a large one may have begun elsewhere
        share_read = f"{phrases.share(counts.binary_share)} of the bytes read"
        left_out = f"{phrases.count(files, 'file')} left out as binary, {share_read}:"
        warnings["binary"] = "\n  ".join([left_out, *_first_of(counts.binaries, files)])
    if counts.doubts:
        misread = f"{phrases.count(counts.doubtful_files, 'file')} perhaps misread:"
        warnings["doubtful"] = "\n  ".join([misread, *_first_of(counts.doubts, counts.doubtful_files)])
    return warnings


def problems_of(counts: Counts) -> list[str]:
    """A few examples of each cause of bad texts, and how many more there are."""
    return describe_problems(counts.problems, counts.causes, _skipped(counts))


def _skipped(counts: Counts) -> int:
    named = (MISPLACED, NO_REPLY, *target_counts.NAMED_REASONS)
    by_reason = counts.bad_texts + sum(counts.rejected.get(reason, 0) for reason in named)
    return max(by_reason, sum(counts.causes.values()), len(counts.problems))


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
    """Skipping such records would hide a whole class from training, or flatter an evaluation."""
    if number := counts.rejected.get(UNKNOWN_LABEL):
        raise InputError(
            f"{corpus} has {phrases.count(number, 'record')} with a label outside the model's head",
            *counts.stray_labels,
            "correct the file or data.label_field, or list every label in data.labels for a new run",
        )


def lengths_of(counts: Counts) -> list[dict[str, Any]]:
    """By powers of two: the texts of that length, and the share of tokens that such a block size keeps."""
    tokens = {int(length): number for length, number in counts.tokens_by_length.items()}
    return [
        {
            "from_tokens": length,
            "texts": counts.texts_by_length[str(length)],
            "block_size_keeps": sum(number for other, number in tokens.items() if other >= length)
            / sum(tokens.values()),
        }
        for length in sorted(tokens)
        if any(tokens.values())
    ]


def describe_lengths(counts: Counts, joined: bool = True) -> str:
    """A text that is `joined` to others must fill a block, and any other must fit into one."""
    rows = lengths_of(counts)
    texts = [row["texts"] for row in rows]
    most, fitting = max([1, *texts]), (np.cumsum(texts) - texts) / max(1, sum(texts))
    lines = [
        f"{row['from_tokens']:>9,} {row['texts']:>11,} {'#' * -(-_BAR * row['texts'] // most):{_BAR}}"
        f" {row['block_size_keeps'] if joined else shorter:.0%}"
        for row, shorter in zip(rows, fitting, strict=True)
    ]
    heading = "tokens kept at that block size" if joined else "texts shorter than that"
    return "\n".join([f"{'from':>9} {'texts':>11} {'':{_BAR}} {heading}", *lines])


def no_blocks(corpus: str, counts: Counts, block_size: int, read: int, size: int) -> InputError:
    """Why `read` of the corpus's `size` bytes gave not one block."""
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
        cause = problems_of(counts) or binaries or ["all of them are empty: add text"]
        return InputError(f"{corpus} has no readable text", texts, *cause)
    lengths = np.repeat([int(length) for length in counts.short_lengths], list(counts.short_lengths.values()))
    median = int(np.median(lengths))
    smaller = max(2, 1 << (median.bit_length() - 1))
    remedies = [
        "set data.short_texts=pack to join short texts" if lengths.sum() >= block_size else "add text"
    ]
    if kept := float(np.mean(lengths >= smaller)):
        remedies.append(f"set data.block_size={smaller} to keep {kept:.0%} of them")
    return InputError(
        f"no text in {corpus} is as long as {block}",
        f"{texts}; the longest has {phrases.count(int(lengths.max()), 'token')}, the median {median:,}",
        *problems_of(counts),
        ", or ".join(remedies),
    )
