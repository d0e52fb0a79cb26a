"""What the counts mean, and which setting would keep more of the text."""

import numpy as np

from lmstream import phrases
from lmstream.errors import InputError
from lmstream.stream.counts import SHORT, Counts

_TOO_MUCH = 0.2


def describe_counts(counts: Counts) -> str:
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in counts.rejected.items())
    return (
        f"{phrases.count(counts.texts, 'text')} kept, {counts.rejected_texts:,} rejected"
        f"{f' ({reasons})' if reasons else ''}; {phrases.count(counts.blocks, 'block')},"
        f" {phrases.count(counts.leftover_tokens, 'token')} left over"
    )


def warnings_for(counts: Counts) -> dict[str, str]:
    """Warnings by topic, so that a later one replaces the earlier."""
    warnings = {}
    if counts.rejected_share > _TOO_MUCH:
        reason = max(counts.rejected_bytes, key=lambda each: counts.rejected_bytes[each])
        remedy = (
            "set data.short_texts=pack in a new run to keep it" if reason == SHORT else "correct the files"
        )
        warnings["rejected"] = (
            f"{counts.rejected_share:.0%} of the text is rejected, most as {reason}: {remedy}"
        )
    if counts.problems:
        warnings["unreadable"] = "\n  ".join(
            ["some texts cannot be read and are rejected:", *counts.problems]
        )
    return warnings


def no_blocks(corpus: str, counts: Counts, block_size: int, read: int, size: int) -> InputError:
    """Why `read` of the corpus's `size` bytes gave not one block."""
    extent = "" if read == size else f" in {phrases.size(read)} of its {phrases.size(size)}"
    texts = f"{phrases.count(counts.texts + counts.rejected_texts, 'text')} read{extent}"
    block = f"one block ({block_size:,} tokens)"
    if counts.texts:
        return InputError(
            f"{corpus} is too small for {block}",
            f"{texts}, with {phrases.count(counts.tokens, 'token')} kept",
            *counts.problems,
            "add text, or lower data.block_size",
        )
    if not counts.short_lengths:
        cause = counts.problems or ["all of them are empty: add text"]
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
        *counts.problems,
        ", or ".join(remedies),
    )
