"""One of the processes that `lmstream train` starts itself."""

import os
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

from lmstream.distributed.launcher import exit_with_parent
from lmstream.run.signals import CAUGHT, Signals


def main(folder: Path, launcher: int) -> int:
    with Signals().caught(to_the_end=True) as signals, exit_with_parent(launcher):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, CAUGHT)  # the launcher has held them back until now
        from lmstream.errors import LmstreamError, LostProcessError
        from lmstream.launch.launch import launch
        from lmstream.launch.processes import REQUEST, leave_outcome
        from lmstream.run.request import Request

        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // size)))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        tell = partial(leave_outcome, folder, rank)
        try:
            tell(launch(Request.from_json((folder / REQUEST).read_text()), signals, tell))
        except LmstreamError as error:
            tell(error)
            return int(isinstance(error, LostProcessError))  # only then must the others be ended
        except Exception:
            if not rank:  # the leader's holds that of whichever process crashed
                traceback.print_exc()
            tell(LmstreamError("training crashed", "the cause is above, and in the run's train.log"))
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
