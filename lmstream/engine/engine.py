"""The forward and backward passes of a model on its devices, split into micro-batches."""

import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError, PassFailedError
from lmstream.base.formats import SeedTag
from lmstream.data.order import seed_for
from lmstream.data.shard import Arrays, rows
from lmstream.engine.block_losses import BlockLosses
from lmstream.engine.device.device import (
    DTYPES,
    Device,
    SharedGpuError,
    Tensors,
    is_out_of_memory,
    without_tf32,
)
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.distributed.ddp import DDP
from lmstream.engine.distributed.fsdp import FSDP
from lmstream.engine.distributed.offload import OptimizerOffload
from lmstream.engine.distributed.parallel import ParallelStrategy, local_shard
from lmstream.engine.model.activation_offload import ActivationOffload, is_layer_input, offloads_activations
from lmstream.engine.model.attention.linear_attention import failed_kernels, separating_texts
from lmstream.engine.model.attention.long_attention import chunked_attention
from lmstream.engine.model.attention.varlen_attention import VarlenAttention
from lmstream.engine.model.attention.varlen_probe import choose_varlen_attention
from lmstream.engine.model.compilation import compile_layers, compiling
from lmstream.engine.model.cpu.kernels import CpuKernels
from lmstream.engine.model.fast_path import skip_mask_checks
from lmstream.engine.model.flops import ModelFlops
from lmstream.engine.model.fp32_math import fp32_math
from lmstream.engine.model.layers import (
    CannotCheckpointError,
    LayerProgress,
    hidden_size,
    layers_of,
    set_checkpointing,
)
from lmstream.engine.model.load_errors import explaining_forward_errors
from lmstream.engine.model.loss import LossFn, LossOptions
from lmstream.engine.model.optional_kernels import suitable_kernels
from lmstream.engine.model.placement import Placement, WeightFormat
from lmstream.engine.model.probe import LogitProbe
from lmstream.engine.model.quantized import count_weights
from lmstream.engine.model.rounding_probe import precision_in_place_of_bf16
from lmstream.engine.model.tiling import Tiling, tile_length, tileable_modules
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model_transform import ModelSetup, prepare_model
from lmstream.engine.tasks.generation import decoding, generate_batch, plan_batches, sample_rows
from lmstream.engine.tasks.objective import Objective
from lmstream.engine.tasks.task import Task

Result = TypeVar("Result")
OnFraction = Callable[[float], None]  # is told how much of the work is done, from 0 to 1

_INPUTS_IN_A_LAYER = 16  # the backward pass of one tiled layer holds about so many times its input
_MOST_REPLIES_AT_ONCE = 64


class TooCoarseError(Exception):
    """`train.precision=auto` has picked bf16, which would spoil this model. It is to be loaded again."""

    def __init__(self, device: Device) -> None:
        self.device = device  # with the precision that suits it


@dataclass
class Engine:
    """A model on its device, with its task, its loss function and its parallel strategy.

    Every process calls each method with the whole batch, and the engine picks out this process's rows.
    """

    model: PreTrainedModel
    task: Task
    loss_fn: LossFn
    device: Device
    dist: DistContext
    parallel: ParallelStrategy
    layers: LayerProgress
    fast: bool  # train.fast_path
    weights: WeightFormat
    varlen: VarlenAttention
    tiling: Tiling
    weight_rms: float | None = None  # of the weights under new adapters, which `train.lr=auto` follows
    cpu_kernels: CpuKernels = field(default_factory=CpuKernels)
    compiled: bool = False
    flops: float = 0.0  # of this process's training passes so far
    _checkpointing: bool = False
    _offload: ActivationOffload | None = None
    _router_loss: bool = False  # as in the last step, so that a trial pass needs as much memory as a step
    _has_compiled_layers: bool = False
    _held_at_failure: int = 0  # the GPU memory that other programs held when memory last ran out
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
        weights: WeightFormat | None = None,
        config: Config | None = None,
    ) -> Self:
        """Runs each transform's `prepare`, checks that the model suits the task, and applies DDP or FSDP."""
        model.eval()
        weights, dist = weights or WeightFormat(), dist or DistContext()
        config = config or dotted.build(dotted.PLACEHOLDERS)
        # A model for FSDP may only fit as shards, so it is checked on the CPU, in its files.
        target = None if sharded else device.torch_device
        prepare_model(model, ModelSetup(config, weights, device.precision, fast, target))
        with without_tf32(), explaining_forward_errors(model, task.spec.name), fp32_math(model):
            task.objective.check(model)
            loss_fn = task.objective.build_loss_fn(model, fast)
            varlen = choose_varlen_attention(model, device, loss_fn.packs, task.block_size)
            model.failed_kernels = failed_kernels(model, device)
            tiling = Tiling(tileable_modules(model, task.block_size) if fast else [])
            finer = precision_in_place_of_bf16(model, task.spec, task.block_size, device)
        if device.is_auto and (finer := dist.broadcast(finer)):
            raise TooCoarseError(replace(device, precision=finer))
        if dist.world_size == 1:
            parallel = OptimizerOffload(model) if weights.masters else ParallelStrategy(model)
        elif sharded:
            placement = Placement(model, weights, device.torch_device)
            parallel = FSDP(model, layers_of(model), device, dist, placement.place)
        else:
            parallel = DDP(model, dist)
        layers = LayerProgress(model)
        engine = cls(model, task, loss_fn, device, dist, parallel, layers, fast, weights, varlen, tiling)
        if fast:
            engine.cpu_kernels = CpuKernels.of(model, device, config.train.cpu_kernels, dist)
        return engine

    @property
    def objective(self) -> Objective:
        return self.task.objective

    @property
    def parameters(self) -> int:
        return count_weights(self.parallel.weights.values())

    @property
    def cost(self) -> ModelFlops:
        trained = tuple(each.requires_grad for each in self.parallel.weights.values())
        if trained not in self._costs:
            self._costs[trained] = ModelFlops.of(self.model)
        return self._costs[trained]

    def forward_backward(
        self,
        blocks: Arrays,
        micro_batch: int,
        factor: float,
        seed_of: Callable[[int], int],
        show: OnFraction,
        router_loss: bool = False,
        by_block: BlockLosses | None = None,
    ) -> Tensor:
        """Accumulates the gradient of `factor` times the summed loss of `blocks`, over micro-batches.

        Returns this process's part of the summed loss. It stays on the device, so the host does not wait.
        So do the losses of its blocks, which are added to `by_block`.
        """
        micro_batches = self._split(blocks, micro_batch)
        self._router_loss = router_loss
        with (
            self.parallel.syncing_gradients((len(micro_batches), self._checkpointing, self.compiled)),
            self._passes(True, 2 * len(micro_batches), show) as options,
        ):
            losses, cost = [torch.zeros((), device=self.device.torch_device)], self.cost
            for number, (start, part) in enumerate(micro_batches, 1):
                self.device.seed(seed_of(start))
                inputs = self._collate(part or rows(blocks, 0, 1))
                if number == len(micro_batches):
                    self.parallel.before_last_pass()
                weight = factor * self.parallel.shards * bool(part)
                observed: list[Tensor] = []
                loss = self._train_on(inputs, replace(options, factor=weight, observe=observed.append))
                if part:
                    losses.append(loss.sum())
                    size, length = next(each.shape for each in inputs.values() if each.ndim == 2)
                    own = range(start, start + size)
                    if by_block and [len(each) for each in observed] == [len(inputs.get("indices", ()))]:
                        targets = np.divmod(inputs["indices"] + self.objective.predicts_next, length)
                        by_block.add_targets(own, observed[0], targets)
                    elif by_block and loss.shape == (size,):
                        by_block.add_blocks(own, loss)
                    self.flops += cost.for_batch(size, length, int(self.objective.count_targets(part).sum()))
        return torch.stack(losses).sum()

    def infer(self, blocks: Arrays, micro_batch: int, show: OnFraction) -> Arrays:
        """Runs the forward pass without gradients, and gathers the task's outputs for each block."""
        micro_batches, found = self._split(blocks, micro_batch), []
        with torch.no_grad(), self._passes(False, len(micro_batches), show) as options:
            for _, part in micro_batches:
                outputs = self._forward(self._collate(part or rows(blocks, 0, 1)), options)
                found += [{name: each.tolist() for name, each in outputs.items()}] if part else []
        found = [each for shares in self.dist.all_gather(found, "outputs") for each in shares]
        if not found:
            return {"loss": np.zeros(0)}
        return {name: np.concatenate([each[name] for each in found]) for name in found[0]}

    def generate(self, prompts: Sequence[str], tokens: int, seed: int, show: OnFraction) -> list[str]:
        """Continues each prompt. Every step uses the same seeds, so samples differ only as the model does."""
        texts: list[str] = []
        for prompt in prompts:
            # Training reseeds before every micro-batch, so seeding here does not affect it.
            self.device.seed(seed_for(SeedTag.SAMPLE, seed, len(texts)))
            progress = self.layers.reporting(lambda n: show(min(1, (len(texts) + n / tokens) / len(prompts))))
            with progress, self.inference():
                sample = partial(self.task.presenter.sample, self.model, prompt, tokens)
                texts.append(self.parallel.wrap(self._in_lockstep)(sample))
        return texts

    def write(
        self, draw: Callable[[PreTrainedModel], Result], length: int, seed: int, show: OnFraction
    ) -> Result:
        """Has `draw` sample rows of `length` tokens from the model, with the same passes in every process."""
        self.device.seed(seed)
        with self.layers.reporting(lambda passes: show(min(1, passes / length))), self.inference():
            return self.parallel.wrap(draw)(self.model)

    def reply(
        self, contexts: Sequence[list[int]], tokens: int, stop_ids: Sequence[int], show: OnFraction
    ) -> list[list[int]]:
        """Continues each context greedily, in batches that are halved if memory runs out.

        Raises PassFailedError in every process if the model cannot write in any of them.
        """
        own = [contexts[row] for row in self.dist.local_range(len(contexts))]
        causes: list[str] = []

        def write() -> list[list[int]]:
            work = partial(self._reply_in_batches, own, tokens, stop_ids, most_rows, show)
            try:
                with self.inference():
                    replies: list[list[int]] = self.parallel.wrap(self._in_lockstep)(work)
                return replies
            except Exception as error:  # `generate` has many ways to fail
                if is_out_of_memory(error) or self.dist.raised_on_all_ranks(error):
                    raise
                causes.append(phrases.first_line(error))
                raise PassFailedError(causes[0]) from None

        most_rows = min(len(contexts), _MOST_REPLIES_AT_ONCE)
        while most_rows:
            if (shares := self.gather_unless_oom(write)) is not None:
                return [reply for share in shares for reply in share]
            if failed := [each for found in self.dist.all_gather(causes, "a failure") for each in found]:
                raise PassFailedError(failed[0])
            if not (most_rows := most_rows // 2):
                raise PassFailedError("out of memory")
        return []

    def write_freely(self, rows: int, length: int, seed: int, show: OnFraction) -> list[list[int]]:
        """Returns rows of ids that the model writes without a prompt. Each has its opening token first."""
        tokenizer = self.task.spec.tokenizer
        opening = tokenizer.encode_prompt("")[:1]
        drawn = self.write(lambda model: sample_rows(model, opening, rows, length), length, seed, show)
        # A model may have spare rows in its head, for which the tokenizer has no token.
        return [[each if each < tokenizer.size else tokenizer.end_id for each in row] for row in drawn]

    @contextmanager
    def inference(self) -> Iterator[None]:
        """For calling the model directly: in eval mode, without gradients, and with any needed autocast."""
        self._set_training(False)
        autocast = nullcontext() if self.weights.dtype == "fp32" else self.device.autocast()
        with torch.no_grad(), self._compiling(False), decoding(self.model), autocast:
            yield

    def probe(self) -> LogitProbe | None:
        """The logits that an export must reproduce. None under FSDP, where the model is never whole."""
        if self.parallel.shards > 1 or not self.dist.is_main:
            return None
        self._set_training(False)
        try:
            with self._compiling(False):
                return LogitProbe.of(self.model, self.task.spec.tokenizer)
        except Exception:  # such as out of memory; the checkpoint matters more, and the export says so
            return None

    def dry_run(self, blocks: Arrays, show: OnFraction) -> None:
        """Runs one forward and backward pass over all of `blocks`, and discards the gradient."""
        factor = 1 / blocks["tokens"].size
        with self._passes(True, 2, show) as options:
            self._train_on(self._collate(blocks), replace(options, factor=factor))
        self.device.synchronize()
        self.parallel.zero_grad()

    def activation_bytes(self, blocks: Arrays, show: OnFraction) -> int:
        """Measures what a forward pass would save for the backward pass, without saving it."""
        kept: list[int] = []
        offloaded: list[int] = []

        def count(saved: Tensor) -> None:
            leaves = self._offload and is_layer_input(saved, hidden_size(self.model))
            (offloaded if leaves else kept).append(saved.nbytes)

        with (
            self._passes(True, 1, show, measuring=True) as options,
            torch.autograd.graph.saved_tensors_hooks(count, _never),
        ):
            self._forward(self._collate(blocks), options)
        self.parallel.zero_grad()
        return sum(kept) + sum(offloaded[:_INPUTS_IN_A_LAYER])

    def run_unless_oom(self, work: Callable[[], Result]) -> Result | None:
        """Returns the result of `work`, or None in every process if any of them runs out of memory."""
        results: list[Result] = []
        return results[0] if self.gather_unless_oom(lambda: results.append(work())) else None

    def gather_unless_oom(
        self, work: Callable[[], Result], context: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> list[Result] | None:
        """Returns every process's result of `work` by rank, or None if any of them runs out of memory.

        `work` runs within `context`, which may raise PassFailedError to have another failure retried too.
        """
        results, self._held_at_failure = [], 0
        with suppress(PassFailedError):
            with self.dist.sharing_errors():
                try:
                    with context():
                        results.append(work())
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    self._held_at_failure = self.device.held_by_others()
                # Outside `except`, so that the error and the failed pass's tensors have been freed.
                if not results:
                    raise PassFailedError("out of memory")
            return self.dist.all_gather(results[0], "the end of a pass")
        self.parallel.zero_grad()
        gc.collect()
        self.device.empty_cache()
        return None

    def held_by_others(self) -> int:
        """The most memory that other programs hold on any process's GPU."""
        return max(self.dist.all_gather(self.device.held_by_others(), "other programs"))

    def held_at_failure(self) -> int:
        """Like `held_by_others`, but also counts programs that have left since memory ran out."""
        own = max(self._held_at_failure, self.device.held_by_others())
        return max(self.dist.all_gather(own, "other programs"))

    def check_gpu_not_shared(self) -> None:
        """Call this after running out of memory, before blaming the settings."""
        if held := self.held_at_failure():
            raise SharedGpuError(self.device.torch_device, held)

    def weights_are_finite(self) -> bool:
        # A tensor's minimum or maximum is NaN or infinite if any element is, and needs no copy of it.
        shards = (local_shard(each.detach()) for each in self.parallel.weights.values())
        extremes = torch.stack([torch.stack(each.aminmax()).float() for each in shards if each.numel()])
        return not self.dist.any(not extremes.isfinite().all())

    @property
    def can_checkpoint_activations(self) -> bool:
        return bool(self.model.supports_gradient_checkpointing)

    @property
    def can_offload_activations(self) -> bool:
        return self.can_checkpoint_activations and self.device.torch_device.type == "cuda"

    def checkpoint_activations(self, wanted: bool, offload: Collection[str] = ()) -> None:
        """Takes train.activation_checkpointing and train.offload, and tiles long blocks where that pays."""
        device = self.device
        offloading = offloads_activations(offload, device.torch_device.type)
        checkpointing = wanted or offloading
        if checkpointing == self._checkpointing and offloading == bool(self._offload):
            return
        if not self.can_checkpoint_activations:
            raise CannotCheckpointError(f"a {type(self.model).__name__}", offloading)
        if checkpointing != self._checkpointing:
            set_checkpointing(self.model, checkpointing)
        self._checkpointing = checkpointing
        self._offload = ActivationOffload(self.model, device.torch_device) if offloading else None
        itemsize = DTYPES[device.precision].itemsize
        tile = tile_length(
            self.task.block_size, hidden_size(self.model), itemsize, device.memory(), offloading
        )
        self.tiling.set_length(tile if checkpointing else None)

    def compile(self, wanted: bool) -> None:
        """Turns torch.compile on or off. The compiling itself happens in the next training pass."""
        if wanted and not self._has_compiled_layers:
            compile_layers(self.model)
            self._has_compiled_layers = True
        self.compiled = wanted

    def _train_on(self, inputs: Arrays, options: LossOptions) -> Tensor:
        """One forward and backward pass. Returns its loss, by block or as one sum."""
        with self._offload.one_pass() if self._offload else nullcontext():
            return self._backward(self._forward(inputs, options), options.factor)

    def _forward(self, inputs: Arrays, options: LossOptions) -> Tensors:
        """The task's forward pass on collated inputs, under autocast and with packed texts kept apart."""
        options = replace(options, positions=inputs.get("positions"))
        packed = options.positions if self.loss_fn.packs else None
        forward = partial(self.objective.forward, self.model, partial(self.loss_fn.losses, options))
        with self.varlen.masks(packed, self.device), self.device.autocast():
            return self.parallel.wrap(forward)(self.device.to_tensors(inputs))

    def _check_ids(self, blocks: Arrays) -> None:
        """A tokenizer may have special tokens that its model lacks. On a GPU, one would be a fatal assert."""
        spec, rows = self.task.spec, self.model.get_input_embeddings().weight.shape[0]
        if rows < spec.tokenizer.size and (highest := int(blocks["tokens"].max())) >= rows:
            raise InputError(
                f"the corpus holds {spec.tokenizer.decode([highest])}, a token that the model has no row for",
                "take it out of the corpus, and go on with `lmstream resume --replan`",
            )

    def _collate(self, blocks: Arrays) -> Arrays:
        self._check_ids(blocks)
        one_width = self.compiled and self.objective.fills_blocks  # each new width would be compiled again
        multiple = self.task.block_size if one_width else self.device.width_multiple
        return self.objective.collate(blocks, multiple)

    def _split(self, blocks: Arrays, micro_batch: int) -> list[tuple[int, Arrays | None]]:
        """This process's micro-batches, each with the index of its first row. None is a dummy pass."""
        size = len(blocks["tokens"])
        own = self.dist.local_range(size)
        parts: list[tuple[int, Arrays | None]] = [
            (start, rows(blocks, start, min(start + micro_batch, own.stop))) for start in own[::micro_batch]
        ]
        # Under FSDP all processes gather each layer together, so all must make the same number of passes.
        most = -(-size // (self.dist.world_size * micro_batch)) if self.parallel.shards > 1 else 0
        return parts + [(0, None)] * (most - len(parts))

    def _reply_in_batches(
        self,
        contexts: list[list[int]],
        tokens: int,
        stop_ids: Sequence[int],
        most_rows: int,
        show: OnFraction,
    ) -> list[list[int]]:
        positions, replies = self.task.spec.positions, dict[int, list[int]]()
        for batch in plan_batches(self.model, contexts, tokens, positions, stop_ids[0], most_rows):
            done, share = len(replies) / len(contexts), len(batch) / len(contexts)
            with self.layers.reporting(partial(_show_part, show, done, share / tokens)):
                written = generate_batch(
                    self.model, [contexts[row] for row in batch], tokens, positions, stop_ids
                )
            replies.update(zip(batch, written, strict=True))
        return [replies[row] for row in range(len(contexts))]

    def _in_lockstep(self, write: Callable[[], Result]) -> Result:
        """Under FSDP, a process whose text ends early makes dummy passes until the others have finished."""
        if self.parallel.shards == 1:
            return write()

        def announce(*_: object) -> None:
            self.dist.any(True)

        with self.model.register_forward_pre_hook(announce):
            written = write()
        while self.dist.any(False):
            self.model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device.torch_device))
        return written

    @contextmanager
    def _passes(
        self, training: bool, number: int, show: OnFraction, measuring: bool = False
    ) -> Iterator[LossOptions]:
        """Sets the mode, the kernels and the progress reports for `number` forward or backward passes."""
        self._set_training(training)
        compiled = self.compiled and training and not measuring
        # The fused softmax is tuned by timing, and each tuning sums in another order.
        repeatable = torch.are_deterministic_algorithms_enabled()
        fused = compiled and self.device.torch_device.type == "cuda" and not repeatable
        with (
            nullcontext() if self.compiled else self.cpu_kernels.in_use(),
            nullcontext() if self.device.is_cpu else skip_mask_checks(),
            chunked_attention(self.model),
            self.varlen.kernel(),
            suitable_kernels(self.model),
            separating_texts(self.model) if self.loss_fn.packs else nullcontext(),
            self._compiling(compiled),
            self.layers.reporting(lambda passes: show(min(1, passes / max(1, number)))),
        ):
            yield LossOptions(router_loss=self._router_loss, compiled=compiled, fused=fused)

    def _compiling(self, wanted: bool) -> AbstractContextManager[None]:
        return compiling(wanted) if self._has_compiled_layers else nullcontext()

    def _backward(self, outputs: Tensors, factor: float) -> Tensor:
        """Empties `outputs`, so that only this frame holds the graph: FSDP must free it after a failure."""
        loss = outputs["loss"]
        outputs.clear()
        if not loss.requires_grad:
            name, kind = self.task.spec.name, type(self.model).__name__
            raise InputError(
                f"{name} is a {kind}, whose loss gives no gradient to the weights that this run trains",
                "leave lora.rank out, to train all of them",
            )
        (loss.sum() * factor).backward()
        return loss.detach()

    def _set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)


def _show_part(show: OnFraction, done: float, share_of_a_pass: float, passes: float) -> None:
    show(min(1, done + share_of_a_pass * passes))


def _never(_: object) -> Tensor:
    raise AssertionError("the measured pass has no backward pass")
