"""A checkpoint leaves the GPU beside the training, and holds what a save in the foreground would."""

import threading
from contextlib import ExitStack
from unittest import mock

import torch

from lmstream.engine.device.pinned import PinnedCopier
from tests.gpu.inside import ONLY_STEPS, train
from tests.kit import STEADY, checkpoint_steps


def traffic_of_saves(settings):
    """What is done with streams, and each copy from the GPU into a tensor, in their order."""
    events, stream = [], torch.cuda.Stream

    def noting(owner, method, describe):
        original = getattr(owner, method)

        def noted(*arguments, **options):
            if words := describe(*arguments, **options):
                events.append(f"{threading.current_thread().name.partition('_')[0]}: {words}")
            return original(*arguments, **options)

        return mock.patch.object(owner, method, noted)

    def name(each):
        return "main" if each == torch.cuda.default_stream() else "side"

    def copy(to, source, non_blocking=False):
        queued = non_blocking and to.is_pinned()
        how = f"{'queued' if queued else 'blocking'} copy on {name(torch.cuda.current_stream())}"
        return source.is_cuda and to.is_cpu and how

    with ExitStack() as stack:
        for each in [
            noting(stream, "wait_stream", lambda one, other: f"{name(one)} follows {name(other)}"),
            noting(stream, "synchronize", lambda one: f"wait for {name(one)}"),
            noting(torch.Tensor, "copy_", copy),
        ]:
            stack.enter_context(each)
        train(settings)
    return events


def test_a_snapshot_goes_into_pinned_memory_on_a_side_stream(gpu, bench):
    settings = gpu.settings(*ONLY_STEPS, *STEADY, "train.deterministic=true", "train.batch_size=2")
    settings += ["train.steps=3", "checkpoint.every=1", "checkpoint.keep=3"]
    one_save = [
        "MainThread: side follows main",
        *["saving: queued copy on side"] * 3,  # the embeddings and their two moments; the rest is small
        "saving: wait for side",
    ]
    assert gpu.call(traffic_of_saves, settings) == one_save * 2  # the last save is in the foreground

    plain = bench.folder / "plain"
    assert gpu.call(traffic_of_saves, [*settings, "checkpoint.background=false", f"run={plain}"]) == []
    assert checkpoint_steps(bench.run) == [1, 2, 3]
    files = [path.relative_to(plain) for path in plain.glob("checkpoints/*/*.safetensors")]
    assert len(files) >= 6
    assert all((bench.run / each).read_bytes() == (plain / each).read_bytes() for each in files)


def copy_three_times():
    copier, found = PinnedCopier(torch.device("cuda")), []
    for size in (30, 10, 300):
        square = torch.randn(size, size, device="cuda")
        tensors = [square[0, :3] > 0, square.T, square[0].bfloat16(), square.sum(), square[:0].long()]
        copier.wait_for_current_stream()
        copies = copier.copy(tensors)
        assert all(torch.equal(copy, each.cpu()) for copy, each in zip(copies, tensors, strict=True))
        assert copies[1].is_pinned()
        found.append(copies[0])
    del copier
    return found[0].data_ptr() == found[1].data_ptr(), [each.is_pinned() for each in found]


def test_the_pinned_buffer_is_used_again_grows_and_is_unlocked(gpu):
    assert gpu.call(copy_three_times) == (True, [False] * 3)
