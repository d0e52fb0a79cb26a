"""A model on its device, with the task that it does. Its passes are shared out over the cluster."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
import torch

from lmstream.data.shard import Arrays, rows
from lmstream.device.device import CrowdedError, Device, Tensors, is_out_of_memory, without_tf32
from lmstream.distributed.context import Cluster
from lmstream.distributed.ddp import Replicated
from lmstream.distributed.fsdp import Sharded
from lmstream.distributed.parallel import Parallel, local_part
from lmstream.errors import InputError, PassFailedError
from lmstream.model.compilation import compile_layers, compiling
from lmstream.model.fast_path import cpu_kernels, fuse_activations, masks_unread
from lmstream.model.flops import Cost
from lmstream.model.layers import LayerClock, layers_of
from lmstream.model.load_errors import first_passes
from lmstream.model.loss import Head
from lmstream.model.probe import LogitProbe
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
    compiled: bool = False
    flops: float = 0.0  # of this process's training passes so far
    _checkpointing: bool = False
    _has_compiled_layers: bool = False
    _held_at_failure: int = 0  # by other programs, when memory last ran out
    _costs: dict[tuple[bool, ...], Cost] = field(default_factory=dict)  # by which weights are trained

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
    ) -> Self:
        model.eval()
        if not sharded:  # otherwise it may fit the device only in shards, and is checked where it lies
            model.to(device.where)
        with without_tf32(), first_passes(model, task.blueprint.name):
            task.check(model)
            if fast:
                fuse_activations(model)
            head = task.head(model, fast)
        if not cluster or cluster.size == 1:
            parallel = Parallel(model)
        elif sharded:
            parallel = Sharded(model, layers_of(model), device, cluster)
        else:
            parallel = Replicated(model, cluster)
        return cls(model, task, head, device, cluster or Cluster(), parallel, LayerClock(model), fast)

    @property
    def parameters(self) -> int:
        return sum(each.numel() for each in self.parallel.weights.values())

    @property
    def cost(self) -> Cost:
        trained = tuple(each.requires_grad for each in self.parallel.weights.values())
        if trained not in self._costs:
            self._costs[trained] = Cost.of(self.model)
        return self._costs[trained]

    def accumulate(
        self, blocks: Arrays, micro_batch: int, factor: float, seed_of: Callable[[int], int], show: Show
    ) -> torch.Tensor:
        """Leaves the gradient of `factor` times the drawn blocks' total loss.

        Returns this process's part of that total, on the device: nothing here waits for it.
        """
        parts = self._parts(blocks, micro_batch)
        with (
            self.parallel.accumulating((len(parts), self._checkpointing, self.compiled)),
            self._passes(True, 2 * len(parts), show),
        ):
            totals, cost = [torch.zeros((), device=self.device.where)], self.cost
            for number, (start, part) in enumerate(parts, 1):
                self.device.seed(seed_of(start))
                inputs = self._inputs(part or rows(blocks, 0, 1))
                if number == len(parts):
                    self.parallel.before_last_pass()
                total = self._backward(inputs, factor * self.parallel.shards * bool(part))
                if part:
                    totals.append(total)
                    size, length = next(each.shape for each in inputs.values() if each.ndim == 2)
                    self.flops += cost.of_pass(size, length, int(self.task.targets(part).sum()))
        return torch.stack(totals).sum()

    def outputs(self, blocks: Arrays, micro_batch: int, show: Show) -> Arrays:
        """The task's outputs for each drawn block, holding no more than one micro-batch's tensors."""
        parts, found = self._parts(blocks, micro_batch), []
        with torch.no_grad(), self._passes(False, len(parts), show):
            for _, part in parts:
                outputs = self._forward(self._inputs(part or rows(blocks, 0, 1)))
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

    def probe(self) -> LogitProbe | None:
        """What an export must reproduce. A sharded model has none, as it is never whole and in fp32."""
        if self.parallel.shards > 1 or not self.cluster.leads:
            return None
        self._set_training(False)
        try:
            with self._compiling(False):
                return LogitProbe.of(self.model, self.task.blueprint.tokenizer)
        except Exception:  # such as a lack of memory: nothing is worth a checkpoint, and the export says so
            return None

    def rehearse(self, blocks: Arrays, show: Show) -> None:
        """A pass there and back in each process, which changes no weight."""
        with self._passes(True, 2, show):
            self._backward(self._inputs(blocks), 1 / blocks["tokens"].size)
        self.device.synchronize()
        self.parallel.clear()

    def kept_for_backward(self, blocks: Arrays, show: Show) -> int:
        """The bytes that a forward pass would keep. Nothing is really kept."""
        sizes: list[int] = []
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.nbytes), _never),
            self._passes(True, 1, show, measuring=True),
        ):
            self._forward(self._inputs(blocks))
        self.parallel.clear()
        return sum(sizes)

    def if_it_fits(self, work: Callable[[], Result]) -> Result | None:
        """None, in every process, if memory runs out in any."""
        results: list[Result] = []
        return results[0] if self.gather_if_it_fits(lambda: results.append(work())) else None

    def gather_if_it_fits(self, work: Callable[[], Result]) -> list[Result] | None:
        """Each process's result, by rank; or None, in every process, if memory runs out in any."""

        def attempt() -> Result:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._held_at_failure = self.device.held_by_others()
            # Only out here is the error gone, and with it the tensors of the failed pass.
            raise PassFailedError("out of memory")

        self._held_at_failure = 0
        with suppress(PassFailedError):
            return self.cluster.gather_from(attempt, "the end of a pass")
        self.parallel.clear()
        gc.collect()
        self.device.release()
        return None

    def held_by_others(self) -> int:
        """The most that other programs hold of any process's GPU."""
        return max(self.cluster.gather(self.device.held_by_others(), "other programs"))

    def held_at_failure(self) -> int:
        """The same, for work that has just not fitted. They may have left while it was cleared away."""
        own = max(self._held_at_failure, self.device.held_by_others())
        return max(self.cluster.gather(own, "other programs"))

    def check_not_crowded(self) -> None:
        """After memory has run out, and before the settings are blamed for it."""
        if held := self.held_at_failure():
            raise CrowdedError(self.device.where, held)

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

    def compile(self, wanted: bool) -> None:
        """Takes effect, and its time, in the next training pass."""
        if wanted and not self._has_compiled_layers:
            compile_layers(self.model)
            self._has_compiled_layers = True
        self.compiled = wanted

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
        compiled = self.compiled and training and not measuring
        # The fused softmax is tuned by timing, and each tuning sums in another order.
        repeatable = torch.are_deterministic_algorithms_enabled()
        self.head.fused = compiled and self.device.where.type == "cuda" and not repeatable
        with (
            self._kernels(),
            nullcontext() if self.device.is_cpu else masks_unread(),
            self._compiling(compiled),
            self.layers.telling(lambda passes: show(min(1, passes / max(1, number)))),
        ):
            yield

    def _compiling(self, wanted: bool) -> AbstractContextManager[None]:
        return compiling(wanted) if self._has_compiled_layers else nullcontext()

    def _kernels(self) -> AbstractContextManager[None]:
        if self.fast and self.device.is_cpu and not self.compiled:
            return cpu_kernels(self.model.get_input_embeddings().weight.shape[1])
        return nullcontext()

    def _inputs(self, blocks: Arrays) -> Arrays:
        one_width = self.compiled and self.task.fills_blocks  # each width would be compiled anew
        return self.task.inputs(blocks, self.task.block_size if one_width else self.device.width_multiple)

    def _forward(self, inputs: Arrays) -> Tensors:
        tensors = self.device.put(inputs)
        with self.device.autocast():
            return self.parallel.run(lambda: self.task.outputs(self.model, self.head, tensors))

    def _backward(self, inputs: Arrays, factor: float) -> torch.Tensor:
        self.head.factor = factor
        total = self._forward(inputs)["loss"].sum()
        if not total.requires_grad:
            name, kind = self.task.blueprint.name, type(self.model).__name__
            raise InputError(
                f"{name} is a {kind}, whose loss gives no gradient to the weights that this run trains",
                "leave lora.rank out, to train all of them",
            )
        (total * factor).backward()
        return total.detach()

    def _set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)


def _never(_: object) -> torch.Tensor:
    raise AssertionError("the measured pass has no backward pass")
