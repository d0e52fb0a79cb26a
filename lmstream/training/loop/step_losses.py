"""Breaks a step's loss down by source and by block, from what each process found in its own blocks."""

import math
import zlib
from collections.abc import Sequence
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmstream.base.config.schema import Config
from lmstream.base.progress import ProgressCallback
from lmstream.data.block_texts import NamedText, TextNamer
from lmstream.data.loader import Batch, DataLoader, Position
from lmstream.engine.block_losses import BlockLoss
from lmstream.engine.tasks.task import Task
from lmstream.run.worst_blocks import KEPT, WorstBlock, worst_of
from lmstream.training.loop.loss_interval import StepLosses

REPLAY = "data.replay"  # stands for replayed text among the names of the sources


class LocalLosses(NamedTuple):
    """What one process tells the others. It is kept short, as a long message takes a second collective."""

    sources: Sequence[Sequence[Any]]  # of each that it had blocks of: its number, summed loss and targets
    worst: Sequence[Sequence[Any]]  # of each block: its row, its loss and its peak


def local_losses(
    losses: Sequence[BlockLoss], targets: NDArray[Any], batch: Batch, usual: float | None
) -> LocalLosses:
    """`targets` has the number of them in each block of the batch. `usual` is the last step's loss."""
    counts = targets.tolist()
    sums: dict[int, tuple[float, int]] = {}
    for each in losses:
        total, number = sums.get(batch.sources[each.row], (0.0, 0))
        sums[batch.sources[each.row]] = (total + each.total, number + counts[each.row])

    def mean(block: BlockLoss) -> float:
        return _rounded(block.total / counts[block.row]) if math.isfinite(block.total) else math.inf

    worst = []
    for block in nlargest(KEPT, (each for each in losses if counts[each.row]), key=mean):
        peak = block.peak(usual)
        loss = mean(block) if math.isfinite(block.total) else None
        worst.append((block.row, loss, peak and [peak.start, peak.stop, _rounded(peak.loss, 3)]))
    return LocalLosses([(source, _rounded(total, 7), n) for source, (total, n) in sums.items()], worst)


def step_losses(step: int, shares: Sequence[Sequence[Any]], batch: Batch, names: Sequence[str]) -> StepLosses:
    """Joins the `LocalLosses` of all processes. `names` are those of the corpus's sources."""
    sums: dict[str, tuple[float, int]] = {}
    blocks = []
    for sources, worst in shares:
        for source, total, targets in sources:
            earlier = sums.get(name := source_name(source, names), (0.0, 0))
            sums[name] = (earlier[0] + total, earlier[1] + targets)
        blocks += [WorstBlock(step, row + 1, loss, _checksum(batch, row), peak) for row, loss, peak in worst]
    return StepLosses(sums, worst_of(blocks, KEPT))


def source_name(source: int, names: Sequence[str]) -> str:
    return names[source] if source < len(names) else REPLAY


def is_in(batch: Batch, block: WorstBlock) -> bool:
    """Whether a batch that was formed again still has the block that was trained on."""
    return block.block <= len(batch.blocks) and _checksum(batch, block.block - 1) == block.checksum


def _checksum(batch: Batch, row: int) -> int:
    """Of one block's tokens. It is short, as every record has several."""
    return zlib.crc32(np.asarray(batch.arrays["tokens"][row], "<u4").tobytes()) % 100_000


def namer_for(
    loader: DataLoader,
    task: Task,
    config: Config,
    on_progress: ProgressCallback,
    most_bytes: float = math.inf,
) -> TextNamer:
    builders = [source.builder for source, _ in loader.sources_at(Position())]
    return TextNamer(builders, task.spec.tokenizer, on_progress, most_bytes, in_order=not config.data.fim)


def texts_of(namer: TextNamer, batch: Batch, row: int, peak: Sequence[Any] | None) -> list[NamedText]:
    return namer.texts_in(*batch.blocks[row], batch.sources[row], range(*peak[:2]) if peak else range(0))


def _rounded(value: float, digits: int = 5) -> float:
    return float(f"{value:.{digits}g}")
