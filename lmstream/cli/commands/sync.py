"""`sync`: sends a run's trackers the steps that they lack, as after an outage that outlasted the run."""

from lmstream.base import phrases
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.run_directory import RunDirectory
from lmstream.run.console import Console
from lmstream.run.status import LIVE_STATES, read_status
from lmstream.run.trackers.sender import Sender, sender_lock
from lmstream.run.trackers.tracker import checked_trackers
from lmstream.training.checkpoint.model_source import started_journal
from lmstream.training.launch.resolve import edited_config


def sync(run: RunDirectory, console: Console) -> None:
    if not (names := checked_trackers(edited_config(run, started_journal(run)))):
        raise InputError(
            f"{run.path} has no tracker", "add one, as in `lmstream set 'log.to=[tensorboard,wandb]'`"
        )
    if (state := read_status(run).state) in LIVE_STATES:
        console.info(f"{run.path} is live, and sends its steps by itself")
        return
    for name in names:
        try:
            with sender_lock(run, name):
                (sender := Sender(run, name)).send(everything=state == "finished")
                sender.close(state)
        except Exception as error:  # each library has its own types
            cause = f"cannot send metrics to {name}: {phrases.first_line(error)}"
            raise LmstreamError(cause, "check its address and your login, and run again") from error
        console.info(f"{name} has the steps up to {max(0, sender.sent_step):,}")
