"""Data parallelism: each process has the whole model, and the processes sum their gradients."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from lmstream.engine.distributed.context import DistContext
from lmstream.engine.distributed.parallel import ParallelStrategy

BUCKET_BYTES = 25 * 2**20  # as in torch's DistributedDataParallel


class DDP(ParallelStrategy):
    """All-reduces the gradients in buckets, each as soon as the last backward pass has filled it.

    torch's DistributedDataParallel does that too, but a rank cannot leave its backward pass: the others would
    wait forever for a rank that has run out of memory, has been asked to stop, or has no block to train on.
    Here such a rank still all-reduces every bucket, and reports its failure in the next `all_gather`.
    """

    def __init__(self, model: nn.Module, dist: DistContext) -> None:
        super().__init__(model)
        self._dist = dist
        self._trainable: list[str] = []
        self._buckets: list[Tensor] = []  # each gradient is a view of one of these
        self._hooks: list[Any] = []
        self._sizes: list[int] = []  # the number of weights in each bucket
        self._pending: list[int] = []  # per bucket, the weights that the last backward pass has yet to reach
        self._all_reduces: list[Any] = []
        dist.all_gather(None, "copying the weights")
        with dist.tensor_collective():
            for each in filter(torch.is_floating_point, self.weights.values()):  # NF4 has its own scales
                distributed.broadcast(each.detach(), 0)

    @contextmanager
    def syncing_gradients(self, layout: Hashable) -> Iterator[None]:
        trainable = [name for name, each in self.weights.items() if each.requires_grad]
        if trainable != self._trainable:
            self._trainable = []  # until every process has allocated the new buckets
            self._make_buckets([self.weights[name] for name in reversed(trainable)])
            self._dist.all_gather(None, "making room for gradients")
            self._trainable = trainable
        try:
            self.zero_grad()
            yield
        finally:
            self._pending = []
            while len(self._all_reduces) < len(self._buckets):
                self._reduce_next_bucket()
            all_reduces, self._all_reduces = self._all_reduces, []
            with self._dist.tensor_collective():
                for work in all_reduces:
                    work.wait()

    def before_last_pass(self) -> None:
        self._pending = list(self._sizes)

    def zero_grad(self) -> None:
        if not self._trainable:
            super().zero_grad()
        for bucket in self._buckets:
            bucket.zero_()

    def _make_buckets(self, weights: Sequence[nn.Parameter]) -> None:
        """`weights` are in the order that a backward pass is likely to reach them."""
        for hook in self._hooks:
            hook.remove()
        self._buckets, self._hooks, self._sizes = [], [], []
        super().zero_grad()
        for number, members in enumerate(_split_into_buckets(weights)):
            sizes = [each.numel() for each in members]
            self._buckets.append(torch.zeros(sum(sizes), device=members[0].device, dtype=members[0].dtype))
            self._sizes.append(len(members))
            on_ready = partial(self._on_gradient_ready, number)
            for weight, part in zip(members, self._buckets[-1].split(sizes), strict=True):
                # Fused optimizers need a gradient to be laid out as its weight is.
                weight.grad = part.as_strided(weight.shape, weight.stride())
                self._hooks.append(weight.register_post_accumulate_grad_hook(on_ready))

    def _on_gradient_ready(self, bucket: int, _weight: Tensor) -> None:
        if not self._pending:
            return
        self._pending[bucket] -= 1
        # Always in order, so that all ranks reduce the same bucket at the same time.
        while len(self._all_reduces) < len(self._buckets) and not self._pending[len(self._all_reduces)]:
            self._reduce_next_bucket()

    def _reduce_next_bucket(self) -> None:
        bucket = self._buckets[len(self._all_reduces)]
        with self._dist.tensor_collective():
            self._all_reduces.append(distributed.all_reduce(bucket, async_op=True))


def _split_into_buckets(weights: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    buckets: list[list[nn.Parameter]] = []
    room = 0
    for each in weights:
        if room <= 0 or each.dtype != buckets[-1][0].dtype:
            buckets.append([])
            room = BUCKET_BYTES
        buckets[-1].append(each)
        room -= each.nbytes
    return buckets
