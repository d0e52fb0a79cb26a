"""The command line in a real process of its own, forked from one that has paid for the imports already."""

import gc
import multiprocessing
import os
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lmstream.training.run", "transformers.models.gpt2.modeling_gpt2"])


def _run(arguments, environment, output):
    gc.freeze()  # so that the collections in a run pass over the imports
    from lmstream.cli.app import main

    os.environ.clear()
    os.environ.update(environment)
    with open(output, "ab") as stream:
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)
    sys.argv = ["lmstream", *arguments]
    main()


class Forked:
    """As much of a Popen as the tests use."""

    def __init__(self, arguments, output):
        self._process = _CONTEXT.Process(target=_run, args=(arguments, dict(os.environ), output))
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self.poll()
