"""`peek`: shows the blocks of one step, or the worst of many steps, as text with their files and lines."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.base.key_scan import mask_keys, mask_keys_in_parts
from lmstream.base.run_directory import RunDirectory
from lmstream.data.block_texts import NamedText, TextNamer, joined
from lmstream.data.loader import Batch
from lmstream.data.shard import Shard, block_at
from lmstream.run.console import Console
from lmstream.run.records import RecordFile
from lmstream.run.worst_blocks import KEPT, WorstBlock, describe_loss, find_worst
from lmstream.training.checkpoint.model_source import started_journal
from lmstream.training.loop.step_losses import is_in, namer_for, source_name, texts_of
from lmstream.training.past_batches import NoSuchBatchError, PastBatches, has_changed, open_past

_LOSS_MARK = "⟦{}⟧"
_RANGE = re.compile(r"(\d{0,18})(?:[:-](\d{0,18}))?", re.ASCII)
_EXAMPLE = "such as `--step 900`, or `--steps 900:1000 --worst 5`"
_MOST_BYTES_COUNTED = 1 << 30  # of one file, for the lines of a whole step; --worst counts through any


def peek(
    run: RunDirectory, step: int | None, console: Console, steps: str | None = None, worst: int | None = None
) -> dict[str, Any]:
    if step and steps is not None:
        raise InputError("--step and --steps do not go together", f"give one of them, {_EXAMPLE}")
    if steps is not None or worst:
        return _worst_blocks(run, _parse_steps(str(step or steps or ":")), worst or KEPT, console)
    if not step:
        raise InputError("peek needs --step, --steps or --worst", f"say what to show, {_EXAMPLE}")
    with open_past(run, console) as past:
        batch = past.batch_of(step)
        namer = namer_for(past.loader, past.task, past.journal.config, console.progress, _MOST_BYTES_COUNTED)
        kept = find_worst(RecordFile(run.metrics), range(step, step + 1), KEPT).blocks
        known = {each.block - 1: each for each in kept}
        if not all(is_in(batch, each) for each in kept):
            raise has_changed(step)
        blocks = [_block(past, namer, batch, step, row, known.get(row)) for row in range(len(batch.blocks))]
    return {"step": step, "epoch": batch.epoch, "batch": batch.digest, "blocks": blocks}


def _parse_steps(text: str) -> range:
    if not (match := _RANGE.fullmatch(re.sub(r"[\s,_]", "", text))):
        raise InputError(
            f"--steps {phrases.one_line(text)} is no range", "write it as 900:1000, 900: or :1000"
        )
    first = max(1, int(match[1] or 1))
    last = int((match[1] if match[2] is None else match[2]) or sys.maxsize - 1)
    if last < first:
        raise InputError(
            f"--steps {text} holds no step", "steps count from 1, and a range begins with its first"
        )
    return range(first, last + 1)


def _worst_blocks(run: RunDirectory, steps: range, number: int, console: Console) -> dict[str, Any]:
    started_journal(run)
    metrics = RecordFile(run.metrics)
    search = find_worst(metrics, steps, number)
    if not search.searched:
        if (logged := metrics.last_logged(sys.maxsize)) is None:
            raise InputError(f"{run.path} has logged no step yet", "try again once it has")
        if logged["step"] < steps.start:
            cause = f"{run.path} has logged no step from {steps.start:,} on"
            raise InputError(cause, f"give steps from 1 to {logged['step']:,}")
        cause = f"{run.path} has no worst blocks on record for those steps, as an earlier lmstream took them"
        raise InputError(cause, "give later steps, or see all the blocks of one with --step")
    found: dict[int, dict[str, Any]] = {}
    by_step = sorted(enumerate(search.blocks), key=lambda each: each[1].step)  # so a window is loaded once
    with open_past(run, console) as past:
        namer = namer_for(past.loader, past.task, past.journal.config, console.progress)
        for step, own in groupby(by_step, lambda each: each[1].step):
            places, blocks = zip(*own, strict=True)
            found |= zip(places, _blocks_of_step(past, namer, step, blocks), strict=True)
    searched = [search.searched[0], search.searched[-1]]
    return {"steps": searched, "exact": search.is_exact, "blocks": [found[each] for each in sorted(found)]}


def _blocks_of_step(
    past: PastBatches, namer: TextNamer, step: int, blocks: Sequence[WorstBlock]
) -> list[dict[str, Any]]:
    """A step that cannot be formed again keeps its place in the list, with the cause."""
    try:
        batch = past.batch_of(step)
        if not all(is_in(batch, each) for each in blocks):
            raise has_changed(step)
    except NoSuchBatchError as error:
        missing: dict[str, Any] = {
            "sources": [],
            "texts": [],
            "tokens": None,
            "text": None,
            "missing": phrases.first_line(error),
        }
        return [{"step": step, "block": each.block, "loss": each.loss, **missing} for each in blocks]
    return [_block(past, namer, batch, step, each.block - 1, each) for each in blocks]


def _block(
    past: PastBatches, namer: TextNamer, batch: Batch, step: int, row: int, kept: WorstBlock | None
) -> dict[str, Any]:
    shard, shard_row = batch.blocks[row]
    arrays, decode = block_at(shard.arrays, shard_row), past.task.spec.tokenizer.decode
    tokens = arrays["tokens"][: arrays.get("lengths")].tolist()
    # Running text is cut anywhere, and half of a key is not recognised without the other.
    before, after = (decode(_running_tokens(shard, shard_row + side)) for side in (-1, 1))

    def masked(*parts: str) -> list[str]:
        return mask_keys_in_parts([before, *parts, after])[1:-1]

    [text] = masked(plain := decode(tokens))
    details = past.task.presenter.describe_block(arrays)
    if has_keys := text != plain:
        details = _without_keys(details, masked)
    peak = None
    if kept and kept.peak:
        start, stop, loss = kept.peak
        words = masked(decode(tokens[:start]), decode(tokens[start:stop]), decode(tokens[stop:]))[1]
        peak = {"start": start, "stop": stop, "loss": loss, "text": words}
    return {
        "step": step,
        "block": row + 1,
        "loss": kept and kept.loss,
        "peak": peak,
        "source": source_name(batch.sources[row], past.loader.source_names),
        "sources": shard.sources_of(shard_row),
        "texts": [_stored(each) for each in texts_of(namer, batch, row, kept and kept.peak)],
        "tokens": None if has_keys else tokens,  # they would spell the key
        "text": text,
        **details,
    }


def _running_tokens(shard: Shard, row: int) -> list[int]:
    is_running = 0 <= row < len(shard) and "lengths" not in shard.arrays
    return shard.arrays["tokens"][row].tolist() if is_running else []


def _stored(text: NamedText) -> dict[str, Any]:
    return asdict(text) | ({"id": mask_keys(text.id)} if isinstance(text.id, str) else {})


def _without_keys(details: dict[str, Any], mask: Callable[..., list[str]]) -> dict[str, Any]:
    masked = {name: mask_keys(each) if isinstance(each, str) else each for name, each in details.items()}
    if parts := details.get("parts"):
        texts = mask(*(part["text"] for part in parts))
        masked["parts"] = [part | {"text": text} for part, text in zip(parts, texts, strict=True)]
    return masked


def describe_blocks(found: dict[str, Any]) -> str:
    is_search, blocks = "steps" in found, found["blocks"]
    sections = [_describe_search(found)] if is_search else []
    if any("parts" in block for block in blocks):
        sections.append(f"{_LOSS_MARK.format('This')} marks the tokens that carry loss.")
    for block in blocks:
        files = phrases.one_line(", ".join(block["sources"])) or "not shown"
        loss = f", loss {describe_loss(block['loss'])}" if is_search or block["loss"] is not None else ""
        body = block.get("missing") or f"{_describe_texts(block)}\n\n{_describe_block(block)}"
        sections.append(f"===== step {block['step']}, block {block['block']}: {files}{loss} =====\n{body}")
    return "\n\n".join(sections)


def _describe_search(found: dict[str, Any]) -> str:
    first, last = found["steps"]
    steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
    limit = f"A run keeps only its {KEPT} worst blocks between two records, and the worst of some steps."
    if not found["blocks"]:
        return (
            f"No block of {steps} is on record, as steps near them had worse ones. {limit} Give more steps."
        )
    heading = f"The {phrases.count(len(found['blocks']), 'block')} with the highest loss in {steps}."
    doubt = "" if found["exact"] else f" Others may be missing. {limit}"
    return f"{heading}{doubt}\nTo take text out of the run, copy its line into the file of data.drop."


def _describe_texts(block: dict[str, Any]) -> str:
    lines, peak = [], block["peak"]
    texts = joined([NamedText(**each) for each in block["texts"]])
    for text in texts:
        remark = ""
        if peak and text.peak:
            remark = (
                f": highest loss, {describe_loss(peak['loss'])} in: {phrases.beginning(peak['text'], 60)}"
            )
        lines.append(f"{text}{remark}")
    return "\n".join(lines)


def _describe_block(block: dict[str, Any]) -> str:
    parts = [(_LOSS_MARK if part["loss"] else "{}").format(part["text"]) for part in block.get("parts", ())]
    targets = [
        f"\n{name}: {'(none in this block)' if block[name] is None else block[name]}"
        for name in ("label", "answer")
        if name in block
    ]
    return "".join([*(parts or [block["text"]]), *targets])
