"""One of the processes that `lmstream train` starts itself."""

import os
import shutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from lmstream.run.signals import Signals

_POLL_SECONDS = 0.05


def main(folder: Path, launcher: int) -> int:
    with Signals().caught(to_the_end=True) as signals:
        from lmstream.commands import launch
        from lmstream.commands.changes import Request
        from lmstream.commands.train import take
        from lmstream.errors import LmstreamError, LostProcessError

        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // size)))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

        def listen() -> None:
            while os.getppid() == launcher:
                with suppress(FileNotFoundError):
                    if not signals.stop_reason:
                        signals.request_stop((folder / launch.STOP).read_text())
                with suppress(FileNotFoundError):
                    if not rank:
                        (folder / launch.SAVE).unlink()
                        signals.save_wanted = True
                time.sleep(_POLL_SECONDS)
            # The launcher was killed. A process that lingered would hold the run against its restart.
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(1)

        threading.Thread(target=listen, name="launcher", daemon=True).start()
        tell = partial(launch.leave_outcome, folder, rank)
        try:
            take(Request.from_json((folder / launch.REQUEST).read_text()), signals, tell)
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
