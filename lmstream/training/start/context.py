"""What `launch` hands to `run_training`. Importing this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lmstream.base import disk
from lmstream.base.run_directory import RunDirectory
from lmstream.data.cache import open_cache
from lmstream.data.corpora import Corpora
from lmstream.data.kinds import with_kinds, with_kinds_of_run
from lmstream.engine.distributed.context import DistContext
from lmstream.run.checkpoint_store import CheckpointStore
from lmstream.run.journal import Journal
from lmstream.run.live import LiveRun
from lmstream.run.request import Callback, ResolvedRequest
from lmstream.training.checkpoint import consistency


@dataclass
class RunContext:
    """An open run: its files, the request to carry out, and this process's place among the others."""

    run: RunDirectory
    journal: Journal
    request: ResolvedRequest
    corpora: Corpora
    store: CheckpointStore
    live: LiveRun
    dist: DistContext
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        config, progress = self.request.config, self.live.reporter.progress
        if self.journal.started:
            config, self.corpora = with_kinds_of_run(config, self.corpora, self.journal.config, progress)
        else:
            config, self.corpora = with_kinds(config, self.corpora, progress)
        self.request = replace(self.request, config=config)

    def make_room(self) -> None:
        """Empties the shard cache, if that is on the same disk as the run."""
        cache = open_cache(self.request.config.data)
        if disk.same_volume(cache.folder, self.run.path) and cache.clear():
            emptied = f"the disk is full, so the shard cache {cache.folder} was emptied"
            self.live.reporter.warn(emptied, topic="room")


def report_metrics_gaps(live: LiveRun, step: int) -> None:
    """Warns of the steps that metrics.jsonl lacks, in a run that resumes from the checkpoint of `step`."""
    set_metrics_gaps(live, consistency.metrics_gaps(live.directory, live.reporter.status.metrics_gaps, step))


def set_metrics_gaps(live: LiveRun, gaps: list[list[int]]) -> None:
    live.reporter.status.metrics_gaps = gaps
    live.reporter.set_warning("metrics", None)  # so that a changed warning is printed again
    live.reporter.set_warning("metrics", consistency.describe_gaps(live.directory, gaps))
