"""A model on its device, with the task that it does. Its passes are shared out over the cluster."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch

from lmstream.cluster.cluster import Cluster
from lmstream.cluster.device import Device, Tensors, is_out_of_memory
from lmstream.cluster.parallel import Parallel, local_part, spread
from lmstream.errors import InputError, PassFailedError
from lmstream.model.flops import Cost
from lmstream.model.head import Head
from lmstream.model.kernels import cpu_kernels
from lmstream.model.layers import LayerClock, layers_of
from lmstream.model.tuning import compile_layers, compiling, fuse_activations
from lmstream.stream.shard import Arrays, rows
from lmstream.tasks.task import Task

Result = TypeVar("Result")
Show = Callable[[float], None]  # hears how far along the work is, from 0 to 1


@dataclass
class Engine:
    model: Any
    task: Task
    head: Head
    device: Device
    cluster: Cluster
    parallel: Parallel
    layers: LayerClock
    fast: bool
    compiled: bool
    flops: float = 0.0  # of this process's training passes so far
    _checkpointing: bool = False

    @classmethod
    def of(
        cls,
        model: Any,
        task: Task,
        device: Device,
        cluster: Cluster | None = None,
        *,
        sharded: bool = False,
        fast: bool = True,
        compiled: bool = False,
    ) -> Self:
        model.eval()
        if not sharded:  # otherwise it may fit the device only in shards, and is checked where it lies
            model.to(device.where)
        task.check(model)
        if fast:
            fuse_activations(model)
        head, cluster = task.head(model, fast), cluster or Cluster()
        if compiled:
            compile_layers(model)
        parallel = spread(model, layers_of(model), sharded, device, cluster)
        return cls(model, task, head, device, cluster, parallel, LayerClock(model), fast, compiled)

    @property
    def parameters(self) -> int:
        return sum(each.numel() for each in self.parallel.weights.values())

    def accumulate(
        self, blocks: Arrays, micro_batch: int, factor: float, seed_of: Callable[[int], int], show: Show
    ) -> float:
        """Leaves the gradient of `factor` times the drawn blocks' total loss. Returns that total."""
        parts, totals = self._parts(blocks, micro_batch), [torch.zeros((), device=self.device.where)]
        cost = Cost.of(self.model)
        with self.parallel.accumulating(), self._passes(True, 2 * len(parts), show):
            for start, part in parts:
                self.device.seed(seed_of(start))
                inputs = self.task.inputs(part or rows(blocks, 0, 1))
                # The processes' gradients are averaged, and must come to their sum.
                total = self._backward(inputs, factor * self.cluster.size * bool(part))
                if part:
                    totals.append(total)
                    number, length = next(each.shape for each in inputs.values() if each.ndim == 2)
                    self.flops += cost.of_pass(number, length, int(self.task.targets(part).sum()))
        return sum(self.cluster.gather(torch.stack(totals).sum().item(), "the loss"))

    def outputs(self, blocks: Arrays, micro_batch: int, show: Show) -> Arrays:
        """The task's outputs for each drawn block, holding no more than one micro-batch's tensors."""
        parts, found = self._parts(blocks, micro_batch), []
        with torch.no_grad(), self._passes(False, len(parts), show):
            for _, part in parts:
                outputs = self._forward(self.task.inputs(part or rows(blocks, 0, 1)))
                found += [{name: each.tolist() for name, each in outputs.items()}] if part else []
        found = [each for shares in self.cluster.gather(found, "outputs") for each in shares]
        if not found:
            return {"loss": np.zeros(0)}
        return {name: np.concatenate([each[name] for each in found]) for name in found[0]}

    def sample(self, prompt: str, tokens: int) -> str:
        self._set_training(False)
        with torch.no_grad(), self._compiling(False):
            return self.parallel.run(
                lambda: self._in_step(lambda: self.task.sample(self.model, prompt, tokens))
            )

    def rehearse(self, blocks: Arrays, show: Show) -> None:
        """A pass there and back in each process, which changes no weight."""
        with self._passes(True, 2, show):
            self._backward(self.task.inputs(blocks), 1 / blocks["tokens"].size)
        self.device.synchronize()
        self.parallel.clear()

    def kept_for_backward(self, blocks: Arrays, show: Show) -> int:
        """The bytes that a forward pass would keep. Nothing is really kept."""
        sizes: list[int] = []
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.nbytes), _never),
            self._passes(True, 1, show, measuring=True),
        ):
            self._forward(self.task.inputs(blocks))
        self.parallel.clear()
        return sum(sizes)

    def if_it_fits(self, work: Callable[[], Result]) -> Result | None:
        """None, in every process, if memory runs out in any."""
        try:
            with self.cluster.together():
                try:
                    return work()
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                # Only out here is the error gone, and with it the tensors of the failed pass.
                raise PassFailedError("out of memory")
        except PassFailedError:
            pass
        self.parallel.clear()
        gc.collect()
        self.device.release()
        return None

    def weights_are_finite(self) -> bool:
        # The largest magnitude is NaN or infinite if any is, and takes no second copy of a weight.
        parts = [
            part for each in self.parallel.weights.values() if (part := local_part(each.detach())).numel()
        ]
        extremes = torch.stack([torch.stack(part.aminmax()) for part in parts])
        return not self.cluster.any(not extremes.isfinite().all())

    @property
    def can_checkpoint_activations(self) -> bool:
        return bool(self.model.supports_gradient_checkpointing)

    def checkpoint_activations(self, wanted: bool) -> None:
        if wanted == self._checkpointing:
            return
        if not self.can_checkpoint_activations:
            raise InputError(
                f"a {type(self.model).__name__} cannot checkpoint its activations",
                "set train.activation_checkpointing=false",
            )
        # transformers has renamed these; both names are in the versions that are allowed.
        word = "activation" if hasattr(self.model, "activation_checkpointing_enable") else "gradient"
        if wanted:
            getattr(self.model, f"{word}_checkpointing_enable")({"use_reentrant": False})
        else:
            getattr(self.model, f"{word}_checkpointing_disable")()
        self._checkpointing = wanted

    def _in_step(self, work: Callable[[], Result]) -> Result:
        """Devices that round differently may end a text at different tokens, and all must gather weights."""
        if self.parallel.shards == 1:
            return work()

        def announce(*_: object) -> None:
            self.cluster.any(True)

        with self.model.register_forward_pre_hook(announce):
            result = work()
        while self.cluster.any(False):
            self.model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device.where))
        return result

    def _parts(self, blocks: Arrays, micro_batch: int) -> list[tuple[int, Arrays | None]]:
        """This process's micro-batches, each with its first row. None is a pass that only keeps step."""
        size = len(blocks["tokens"])
        share = self.cluster.share(size)
        parts: list[tuple[int, Arrays | None]] = [
            (start, rows(blocks, start, min(start + micro_batch, share.stop)))
            for start in share[::micro_batch]
        ]
        # A sharded model's layers are gathered by all processes at once, so all make as many passes.
        most = -(-size // (self.cluster.size * micro_batch)) if self.parallel.shards > 1 else 0
        return parts + [(0, None)] * (most - len(parts))

    @contextmanager
    def _passes(self, training: bool, number: int, show: Show, measuring: bool = False) -> Iterator[None]:
        self._set_training(training)
        with (
            self._kernels(),
            self._compiling(training and not measuring),
            self.layers.telling(lambda passes: show(min(1, passes / max(1, number)))),
        ):
            yield

    def _compiling(self, wanted: bool) -> AbstractContextManager[None]:
        return compiling(wanted) if self.compiled else nullcontext()

    def _kernels(self) -> AbstractContextManager[None]:
        if self.fast and self.device.is_cpu and not self.compiled:
            return cpu_kernels(self.model.get_input_embeddings().weight.shape[1])
        return nullcontext()

    def _forward(self, inputs: Arrays) -> Tensors:
        tensors = self.device.put(inputs)
        with self.device.autocast():
            return self.parallel.run(lambda: self.task.outputs(self.model, self.head, tensors))

    def _backward(self, inputs: Arrays, factor: float) -> torch.Tensor:
        self.head.factor = factor
        total = self._forward(inputs)["loss"].sum()
        (total * factor).backward()
        return total.detach()

    def _set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)


def _never(_: object) -> torch.Tensor:
    raise AssertionError("the measured pass has no backward pass")
