"""The objects through which a training process reports on its run and receives stop and save requests."""

from dataclasses import dataclass

from lmstream.run.directory import RunDirectory
from lmstream.run.folder_watcher import FolderWatcher
from lmstream.run.log_writer import BufferedLogWriter
from lmstream.run.reporter import StatusReporter
from lmstream.run.signals import Signals
from lmstream.run.time_limit import TimeLimit


@dataclass(frozen=True)
class LiveRun:
    """A run that this process is working on. On ranks other than 0, nothing in it writes or prints."""

    directory: RunDirectory  # NULL_RUN on ranks other than 0
    reporter: StatusReporter
    log_writer: BufferedLogWriter
    signals: Signals
    time_limit: TimeLimit
    folder: FolderWatcher
