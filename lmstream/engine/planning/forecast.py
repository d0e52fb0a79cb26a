"""Calculates the memory, disk and speed of one choice of settings on a target."""

from dataclasses import dataclass, field, replace

from lmstream.base.config.checks import packs_whole
from lmstream.base.config.schema import Config
from lmstream.base.config.sources import CONVERSATIONS, kinds_in
from lmstream.engine.build import needs_sharding
from lmstream.engine.device.device import DTYPES
from lmstream.engine.device.host_gradients import chunk_bytes
from lmstream.engine.memory import MemoryEstimate, check_suits_offload
from lmstream.engine.model.activation_offload import offloads_activations
from lmstream.engine.model.flops import ModelFlops
from lmstream.engine.model.layers import hidden_size
from lmstream.engine.model.placement import WeightFormat
from lmstream.engine.model.tiling import tile_length
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.weights import stored_itemsize
from lmstream.engine.planning.activations import Pass, PassMemory, loss_bytes, pass_memory, rough_memory
from lmstream.engine.planning.cost import cost_of
from lmstream.engine.planning.run_size import run_bytes
from lmstream.engine.planning.skeleton import Skeletons
from lmstream.engine.planning.target import Target

UTILIZATION = 0.35  # of the data-sheet speed; docs/benchmarks.md has 32% to 52% for an H100
_NF4_SLOWDOWN = 1.25  # each matrix is unpacked for each product
_MLP_SHARE = 2 / 3  # of a layer's products with weights
# Bytes a second, in an ordinary workstation.
HOST_BANDWIDTH = 50e9
BUS_BANDWIDTH = 20e9  # each way, between main memory and the GPU


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What a run would need. `lmstream check --gpu --json` prints these fields."""

    fits: bool
    memory_bytes: int  # the peak on each device
    state_bytes: int  # the part of it that is weights, gradients and optimizer state
    host_bytes: int  # the main memory that train.offload takes, for all devices together
    precision: str
    parallel: str | None  # None on one device
    micro_batch: int
    activation_checkpointing: bool
    offload: list[str]  # what is in main memory
    tile: int | None  # the tokens that MLPs take at a time, if not all
    checkpoint_bytes: int
    run_bytes: int
    tokens_per_second: float | None  # None if the device's speed is not known
    seconds: float | None  # None also if the run's length is not known
    cost: float | None  # of those seconds on all devices; None also without a price
    untraced: str | None  # why the activations come from a rough formula, if they do


@dataclass
class Forecaster:
    """Forecasts variations of one run. It keeps its traces, which take most of the time."""

    skeletons: Skeletons
    target: Target
    tokens: int | None  # the run's length
    _traces: dict[tuple[int, Pass], PassMemory] = field(default_factory=dict)
    _states: dict[tuple[int, bool, str], MemoryEstimate] = field(default_factory=dict)

    def state(self, config: Config) -> MemoryEstimate:
        """The weights, gradients and optimizer state, sharded if training would shard them."""
        model, device = self.skeletons.model_for(config), self.target.device_for(config)
        settings, held = config.train, WeightFormat.for_training(config, device)
        if (key := (id(model), held.quantized, settings.optimizer)) not in self._states:
            self._states[key] = MemoryEstimate.of_model(
                model, settings.optimizer, device.precision, weights=held
            )
        half = device.precision != "fp32"
        whole = replace(self._states[key], held=held, half_precision=half)
        check_suits_offload(whole, self.target.count)
        sharded = needs_sharding(whole, settings.parallel, device)
        return replace(whole, shards=self.target.count) if sharded else whole

    def forecast(self, config: Config) -> Forecast:
        """Takes the settings as they are, with one block for train.micro_batch=auto."""
        model, state = self.skeletons.model_for(config), self.state(config)
        shape = self._pass(config, state)
        traced = self._trace(model, config, shape)
        peak = self._peak_bytes(config, state, shape, traced)
        checkpoint, run = self._disk_bytes(config, state)
        speed = self._tokens_per_second(config, state, shape)
        host = state.host_bytes + self.target.count * traced.offloaded
        offloaded = {"activations": shape.offloading, "optimizer": state.held.masters}
        seconds = self.tokens / speed if self.tokens and speed else None
        return Forecast(
            fits=peak <= self.target.usable_bytes and self.target.has_main_memory_for(host),
            memory_bytes=peak,
            state_bytes=state.minimum_bytes,
            host_bytes=host,
            precision=shape.precision,
            parallel=None if self.target.count == 1 else "fsdp" if state.shards > 1 else "ddp",
            micro_batch=shape.blocks,
            activation_checkpointing=shape.checkpointing,
            offload=[name for name in offloaded if offloaded[name]],
            tile=shape.tile,
            checkpoint_bytes=checkpoint,
            run_bytes=run,
            tokens_per_second=speed,
            seconds=seconds,
            cost=cost_of(seconds, self.target.count, self.target.price),
            untraced=traced.untraced,
        )

    def _trace(self, model: PreTrainedModel, config: Config, shape: Pass) -> PassMemory:
        if (key := (id(model), shape)) not in self._traces:
            # After one failure, others are likely, and each may take seconds.
            why = next((each.untraced for each in self._traces.values() if each.untraced), None)
            self._traces[key] = rough_memory(model, shape, why) if why else pass_memory(model, config, shape)
        return self._traces[key]

    def _local_batch(self, config: Config) -> int:
        return -(-config.train.batch_size_on(self.target.count) // self.target.count)

    def _pass(self, config: Config, state: MemoryEstimate) -> Pass:
        settings, precision = config.train, self.target.device_for(config).precision
        # FSDP gathers weights in the precision of the pass, and NF4 unpacks them to it.
        weights = WeightFormat(precision if state.shards > 1 else state.held.dtype, state.held.lora)
        offloading = offloads_activations(settings.offload, self.target.kind)
        checkpointing = settings.activation_checkpointing or offloading
        length, width = self.skeletons.block_size, hidden_size(self.skeletons.model_for(config))
        tile = tile_length(length, width, DTYPES[precision].itemsize, self.target.card.memory, offloading)
        has_conversations = CONVERSATIONS in kinds_in(config.task, config.data.train, config.data.eval)
        return Pass(
            blocks=1
            if settings.micro_batch == "auto"
            else min(settings.micro_batch, self._local_batch(config)),
            length=length,
            target_share=config.data.mask_rate if config.task == "masked" else 1.0,
            packed=has_conversations or config.data.isolate_texts or packs_whole(config.data),
            weights=weights,
            precision=precision,
            checkpointing=checkpointing,
            offloading=offloading,
            tile=tile if checkpointing and settings.fast_path else None,
            sum_itemsize=state.held.exact.trained_itemsize if state.held.masters else 0,
            fast=settings.fast_path,
            device_type=self.target.kind,
            has_bf16=self.target.card.has_bf16,
        )

    def _peak_bytes(self, config: Config, state: MemoryEstimate, shape: Pass, traced: PassMemory) -> int:
        """The largest of a training pass, the optimizer's step and an evaluation."""
        model = self.skeletons.model_for(config)
        if state.shards > 1:
            return state.state_bytes + max(traced.later, state.update_bytes // state.shards)
        if state.held.masters:  # each gradient leaves the device when it is made
            traced_too = chunk_bytes(state.trained.largest, shape.sum_itemsize)
            return state.minimum_bytes - traced_too + traced.later + state.unpacked_bytes
        # One device frees the gradients before each step, so a step of one pass starts without them.
        one_pass = self.target.count == 1 and shape.blocks == self._local_batch(config)
        training = traced.first - state.gradient_bytes if one_pass else traced.later
        peak = state.minimum_bytes + max(training + state.unpacked_bytes, state.update_bytes)
        if one_pass and config.eval.every != "off" and config.eval.blocks:  # it runs beside the gradients
            copies = 2 * state.trained.total * (state.half_precision and state.held.trained_itemsize == 4)
            return max(peak, state.minimum_bytes + copies + loss_bytes(model, shape))
        return peak

    def _disk_bytes(self, config: Config, state: MemoryEstimate) -> tuple[int, int]:
        """One checkpoint, and the whole run, as training/start/estimate.py counts them."""
        lora = state.held.lora
        itemsize = stored_itemsize(self.skeletons.model_config)
        weights = 4 * state.trained.total if lora else state.weight_bytes + itemsize * state.carried
        checkpoint = weights + state.optimizer_bytes
        steps = (self.tokens or 0) // (
            config.train.batch_size_on(self.target.count) * self.skeletons.block_size
        )
        return checkpoint, run_bytes(config, steps, checkpoint, (state.weights + state.carried) * itemsize)

    def _tokens_per_second(self, config: Config, state: MemoryEstimate, shape: Pass) -> float | None:
        card, length = self.target.card, shape.length
        if not card.tflops:
            return None
        flops = ModelFlops.of(self.skeletons.model_for(config))
        cost = flops.for_batch(1, length, round(length * shape.target_share)) / length
        if shape.checkpointing:  # one more forward pass, which is half of a pass over frozen weights
            cost *= 3 / 2 if shape.weights.lora else 4 / 3
        if shape.tile:  # and one more through the MLPs
            cost += _MLP_SHARE * flops.per_token / (2 if shape.weights.lora else 3)
        if config.lora.base == "nf4":
            cost *= _NF4_SLOWDOWN
        if shape.precision == "fp32" or (shape.precision == "bf16" and not card.has_bf16):
            cost *= 2 if card.has_bf16 and config.train.tf32 else 8  # TF32, or no tensor cores at all
        local_batch = self._local_batch(config)  # a step takes as long as the device with the most blocks
        seconds = local_batch * length * cost / (UTILIZATION * card.tflops * 1e12)
        if state.held.masters:  # each pass sends all gradients, and the update reads and writes everything
            copying = -(-local_batch // shape.blocks) * state.gradient_bytes / BUS_BANDWIDTH
            seconds = max(seconds, copying) + 2 * state.host_bytes / HOST_BANDWIDTH
        return config.train.batch_size_on(self.target.count) * length / seconds if cost else None
