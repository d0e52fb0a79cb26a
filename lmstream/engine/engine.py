"""A model on its device, with the task that it does. Its passes are shared out over the cluster."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Self, TypeVar

import numpy as np
import torch

from lmstream.data.shard import Arrays, rows
from lmstream.device.device import Device, SharedGpuError, Tensors, is_out_of_memory, without_tf32
from lmstream.distributed.context import DistContext
from lmstream.distributed.ddp import DDP
from lmstream.distributed.fsdp import FSDP
from lmstream.distributed.parallel import ParallelStrategy, local_part
from lmstream.errors import InputError, PassFailedError
from lmstream.model.compilation import compile_layers, compiling
from lmstream.model.fast_path import cpu_kernels, fuse_activations, masks_unread
from lmstream.model.flops import ModelFlops
from lmstream.model.layers import LayerProgress, layers_of
from lmstream.model.load_errors import explaining_forward_errors
from lmstream.model.loss import LossFn
from lmstream.model.probe import LogitProbe
from lmstream.model.types import PreTrainedModel
from lmstream.tasks.task import Task

Result = TypeVar("Result")
Show = Callable[[float], None]  # hears how far along the work is, from 0 to 1


@dataclass
class Engine:
    model: PreTrainedModel
    task: Task
    loss_fn: LossFn
    device: Device
    dist: DistContext
    parallel: ParallelStrategy
    layers: LayerProgress
    fast: bool
    compiled: bool = False
    flops: float = 0.0  # of this process's training passes so far
    _checkpointing: bool = False
    _has_compiled_layers: bool = False
    _held_at_failure: int = 0  # by other programs, when memory last ran out
    _costs: dict[tuple[bool, ...], ModelFlops] = field(default_factory=dict)  # by which weights are trained

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        task: Task,
        device: Device,
        dist: DistContext | None = None,
        *,
        sharded: bool = False,
        fast: bool = True,
    ) -> Self:
        model.eval()
        if not sharded:  # otherwise it may fit the device only in shards, and is checked where it lies
            model.to(device.torch_device)
        with without_tf32(), explaining_forward_errors(model, task.spec.name):
            task.check(model)
            if fast:
                fuse_activations(model)
            loss_fn = task.build_loss_fn(model, fast)
        if not dist or dist.world_size == 1:
            parallel = ParallelStrategy(model)
        elif sharded:
            parallel = FSDP(model, layers_of(model), device, dist)
        else:
            parallel = DDP(model, dist)
        return cls(model, task, loss_fn, device, dist or DistContext(), parallel, LayerProgress(model), fast)

    @property
    def parameters(self) -> int:
        return sum(each.numel() for each in self.parallel.weights.values())

    @property
    def cost(self) -> ModelFlops:
        trained = tuple(each.requires_grad for each in self.parallel.weights.values())
        if trained not in self._costs:
            self._costs[trained] = ModelFlops.of(self.model)
        return self._costs[trained]

    def forward_backward(
        self, blocks: Arrays, micro_batch: int, factor: float, seed_of: Callable[[int], int], show: Show
    ) -> torch.Tensor:
        """Leaves the gradient of `factor` times the drawn blocks' total loss.

        Returns this process's part of that total, on the device: nothing here waits for it.
        """
        parts = self._parts(blocks, micro_batch)
        with (
            self.parallel.syncing_gradients((len(parts), self._checkpointing, self.compiled)),
            self._passes(True, 2 * len(parts), show),
        ):
            totals, cost = [torch.zeros((), device=self.device.torch_device)], self.cost
            for number, (start, part) in enumerate(parts, 1):
                self.device.seed(seed_of(start))
                inputs = self._inputs(part or rows(blocks, 0, 1))
                if number == len(parts):
                    self.parallel.before_last_pass()
                total = self._backward(inputs, factor * self.parallel.shards * bool(part))
                if part:
                    totals.append(total)
                    size, length = next(each.shape for each in inputs.values() if each.ndim == 2)
                    self.flops += cost.of_pass(size, length, int(self.task.count_targets(part).sum()))
        return torch.stack(totals).sum()

    def infer(self, blocks: Arrays, micro_batch: int, show: Show) -> Arrays:
        """The task's outputs for each drawn block, holding no more than one micro-batch's tensors."""
        parts, found = self._parts(blocks, micro_batch), []
        with torch.no_grad(), self._passes(False, len(parts), show):
            for _, part in parts:
                outputs = self._forward(self._inputs(part or rows(blocks, 0, 1)))
                found += [{name: each.tolist() for name, each in outputs.items()}] if part else []
        found = [each for shares in self.dist.all_gather(found, "outputs") for each in shares]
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
        if self.parallel.shards > 1 or not self.dist.is_main:
            return None
        self._set_training(False)
        try:
            with self._compiling(False):
                return LogitProbe.of(self.model, self.task.spec.tokenizer)
        except Exception:  # such as a lack of memory: nothing is worth a checkpoint, and the export says so
            return None

    def dry_run(self, blocks: Arrays, show: Show) -> None:
        """A pass there and back in each process, which changes no weight."""
        with self._passes(True, 2, show):
            self._backward(self._inputs(blocks), 1 / blocks["tokens"].size)
        self.device.synchronize()
        self.parallel.zero_grad()

    def activation_bytes(self, blocks: Arrays, show: Show) -> int:
        """The bytes that a forward pass would keep. Nothing is really kept."""
        sizes: list[int] = []
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.nbytes), _never),
            self._passes(True, 1, show, measuring=True),
        ):
            self._forward(self._inputs(blocks))
        self.parallel.zero_grad()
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
            return self.dist.gather_from(attempt, "the end of a pass")
        self.parallel.zero_grad()
        gc.collect()
        self.device.empty_cache()
        return None

    def held_by_others(self) -> int:
        """The most that other programs hold of any process's GPU."""
        return max(self.dist.all_gather(self.device.held_by_others(), "other programs"))

    def held_at_failure(self) -> int:
        """The same, for work that has just not fitted. They may have left while it was cleared away."""
        own = max(self._held_at_failure, self.device.held_by_others())
        return max(self.dist.all_gather(own, "other programs"))

    def check_gpu_not_shared(self) -> None:
        """After memory has run out, and before the settings are blamed for it."""
        if held := self.held_at_failure():
            raise SharedGpuError(self.device.torch_device, held)

    def weights_are_finite(self) -> bool:
        # The largest magnitude is NaN or infinite if any is, and takes no second copy of a weight.
        parts = [
            part for each in self.parallel.weights.values() if (part := local_part(each.detach())).numel()
        ]
        extremes = torch.stack([torch.stack(part.aminmax()) for part in parts])
        return not self.dist.any(not extremes.isfinite().all())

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
            self.dist.any(True)

        with self.model.register_forward_pre_hook(announce):
            result = work()
        while self.dist.any(False):
            self.model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device.torch_device))
        return result

    def _parts(self, blocks: Arrays, micro_batch: int) -> list[tuple[int, Arrays | None]]:
        """This process's micro-batches, each with its first row. None is a pass that only keeps step."""
        size = len(blocks["tokens"])
        share = self.dist.local_range(size)
        parts: list[tuple[int, Arrays | None]] = [
            (start, rows(blocks, start, min(start + micro_batch, share.stop)))
            for start in share[::micro_batch]
        ]
        # A sharded model's layers are gathered by all processes at once, so all make as many passes.
        most = -(-size // (self.dist.world_size * micro_batch)) if self.parallel.shards > 1 else 0
        return parts + [(0, None)] * (most - len(parts))

    @contextmanager
    def _passes(self, training: bool, number: int, show: Show, measuring: bool = False) -> Iterator[None]:
        self._set_training(training)
        compiled = self.compiled and training and not measuring
        # The fused softmax is tuned by timing, and each tuning sums in another order.
        repeatable = torch.are_deterministic_algorithms_enabled()
        self.loss_fn.fused = compiled and self.device.torch_device.type == "cuda" and not repeatable
        with (
            self._kernels(),
            nullcontext() if self.device.is_cpu else masks_unread(),
            self._compiling(compiled),
            self.layers.reporting(lambda passes: show(min(1, passes / max(1, number)))),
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
        return self.task.collate(blocks, self.task.block_size if one_width else self.device.width_multiple)

    def _forward(self, inputs: Arrays) -> Tensors:
        tensors = self.device.to_tensors(inputs)
        with self.device.autocast():
            return self.parallel.run(lambda: self.task.forward(self.model, self.loss_fn, tensors))

    def _backward(self, inputs: Arrays, factor: float) -> torch.Tensor:
        self.loss_fn.factor = factor
        total = self._forward(inputs)["loss"].sum()
        if not total.requires_grad:
            name, kind = self.task.spec.name, type(self.model).__name__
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
