"""The entry point of each worker process that `lmstream train` starts."""

import os
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

from lmstream.base.cgroups import usable_cores
from lmstream.base.child_process import RUN_SIGNALS
from lmstream.base.signals import Signals
from lmstream.engine.distributed.launcher import exit_before_finalization, exit_with_parent


def main(folder: Path, launcher: int) -> int:
    with Signals().installed(ignore_afterwards=True) as signals, exit_with_parent(launcher):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RUN_SIGNALS)  # the launcher started it with these blocked
        from lmstream.base.errors import LmstreamError, LostProcessError
        from lmstream.run.request import Request
        from lmstream.training.launch.launch import launch
        from lmstream.training.launch.processes import REQUEST, write_outcome

        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // size)))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        report = partial(write_outcome, folder, rank)
        try:
            report(launch(Request.from_json((folder / REQUEST).read_text()), signals, report))
        except LmstreamError as error:
            report(error)
            return int(isinstance(error, LostProcessError))  # 1 makes the launcher end the other workers
        except Exception:
            if not rank:  # rank 0's traceback includes that of whichever rank crashed
                traceback.print_exc()
            report(LmstreamError("training crashed", "the cause is above, and in the run's train.log"))
    return 0


if __name__ == "__main__":
    exit_before_finalization(main(Path(sys.argv[1]), int(sys.argv[2])))
