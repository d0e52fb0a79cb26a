"""Data parallelism: each process has the whole model, and their gradients are summed."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from lmstream.distributed.context import DistContext
from lmstream.distributed.parallel import ParallelStrategy

BUCKET_BYTES = 25 * 2**20  # as in torch's DistributedDataParallel


class DDP(ParallelStrategy):
    """All-reduces the gradients in buckets, each as soon as the last backward pass has filled it.

    torch's DistributedDataParallel does that too, but cannot be left in the middle: the others would
    wait for good on a process that has run out of memory, has been told to stop, or has no block.
    Here such a process still sends all its buckets, and tells the others at the meeting that follows.
    """

    def __init__(self, model: nn.Module, dist: DistContext) -> None:
        super().__init__(model)
        self._dist = dist
        self._trained: list[str] = []
        self._buckets: list[Tensor] = []  # each gradient is a view of one of these
        self._hooks: list[Any] = []
        self._sizes: list[int] = []  # the number of weights in each bucket
        self._missing: list[int] = []  # and how many of them the last backward pass has yet to reach
        self._sent: list[Any] = []
        dist.all_gather(None, "copying the weights")
        with dist.tensor_collective():
            for each in self.weights.values():
                distributed.broadcast(each.detach(), 0)

    @contextmanager
    def syncing_gradients(self, layout: Hashable) -> Iterator[None]:
        if (trained := [name for name, each in self.weights.items() if each.requires_grad]) != self._trained:
            self._trained = []  # until every process has found room for the new buckets
            self._make_buckets([self.weights[name] for name in reversed(trained)])
            self._dist.all_gather(None, "making room for gradients")
            self._trained = trained
        try:
            self.zero_grad()
            yield
        finally:
            self._missing = []
            while len(self._sent) < len(self._buckets):
                self._send_next()
            sent, self._sent = self._sent, []
            with self._dist.tensor_collective():
                for work in sent:
                    work.wait()

    def before_last_pass(self) -> None:
        self._missing = list(self._sizes)

    def zero_grad(self) -> None:
        if not self._trained:
            super().zero_grad()
        for bucket in self._buckets:
            bucket.zero_()

    def _make_buckets(self, weights: Sequence[nn.Parameter]) -> None:
        """`weights` are in the order that a backward pass is likely to reach them."""
        for hook in self._hooks:
            hook.remove()
        self._buckets, self._hooks, self._sizes = [], [], []
        super().zero_grad()
        for number, members in enumerate(_in_buckets(weights)):
            sizes = [each.numel() for each in members]
            self._buckets.append(torch.zeros(sum(sizes), device=members[0].device, dtype=members[0].dtype))
            self._sizes.append(len(members))
            for weight, part in zip(members, self._buckets[-1].split(sizes), strict=True):
                # Fused optimizers need a gradient to be laid out as its weight is.
                weight.grad = part.as_strided(weight.shape, weight.stride())
                self._hooks.append(weight.register_post_accumulate_grad_hook(partial(self._filled, number)))

    def _filled(self, bucket: int, _weight: Tensor) -> None:
        if not self._missing:
            return
        self._missing[bucket] -= 1
        # Always in order, so that the processes send the same bucket at the same time.
        while len(self._sent) < len(self._buckets) and not self._missing[len(self._sent)]:
            self._send_next()

    def _send_next(self) -> None:
        with self._dist.tensor_collective():
            self._sent.append(distributed.all_reduce(self._buckets[len(self._sent)], async_op=True))


def _in_buckets(weights: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    buckets: list[list[nn.Parameter]] = []
    room = 0
    for each in weights:
        if room <= 0:
            buckets.append([])
            room = BUCKET_BYTES
        buckets[-1].append(each)
        room -= each.nbytes
    return buckets
