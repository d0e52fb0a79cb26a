"""Kills a run on the GPU and resumes it, beside a run that nothing interrupts."""

import signal

from tests.kit import ENDLESS, checkpoint_steps, column, last_step


def resumed_and_whole(gpu, bench, settings, killed_after, more_steps):
    """Returns the two finished runs."""
    # An untrained chat model never ends a reply, and each token is slow on the simulated device.
    bench.patches.set("lmstream.training.evaluation.quiz.examiner.REPLY_TOKENS", 3)
    run, whole = bench.run, bench.folder / "whole"
    process = gpu.fork("train", *settings, ENDLESS)
    bench.wait_for(lambda: checkpoint_steps(run) and last_step(run) > killed_after, process)
    process.kill()
    assert process.wait() == -signal.SIGKILL

    steps = last_step(run) + more_steps
    assert gpu.fork("resume", run, f"train.steps={steps}").wait() == 0, bench.output()
    reference = [
        *settings,
        f"train.steps={steps}",
        f"run={whole}",
        "sample.every=off",
        "checkpoint.every=off",
    ]
    assert gpu.fork("train", *reference).wait() == 0, bench.output()
    assert column(run, "step") == list(range(1, steps + 1))
    return run, whole
