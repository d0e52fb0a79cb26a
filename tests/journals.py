"""Journals and events for tests that need no run."""

from lmstream import load_config
from lmstream.base.config import dotted
from lmstream.base.run_directory import NULL_RUN
from lmstream.run.events import FilesChanged, Start, to_line
from lmstream.run.journal import Journal

RESOLVED = {
    "data.block_size": 8,
    "eval.blocks": 2,
    "train.batch_size": 2,
    "train.compile": False,
    "train.lr": 0.5,
    "train.micro_batch": 2,
    "train.warmup_steps": 0,
}
SETTINGS = dotted.settings_of(load_config(None, ["model.name=a/b", "data.train=c"])) | RESOLVED


def journal_of(*events):
    return Journal(NULL_RUN, "".join(map(to_line, [Start(step=0, settings=SETTINGS), *events])))


def arrival(name="a.txt", plan=0, step=1):
    added = [(name, 10, "1", 0, 0)]
    return FilesChanged(step=step, plan=plan, source=0, at=(0, 1, True), added=added, gone={}, back=[])
