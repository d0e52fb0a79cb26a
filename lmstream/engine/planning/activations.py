"""Finds the memory of a forward and backward pass, by running a model's first layers on fake tensors."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from lmstream.base import phrases
from lmstream.base.config.schema import Config
from lmstream.engine.device.device import DTYPES
from lmstream.engine.device.host_gradients import chunk_bytes
from lmstream.engine.model.activation_offload import is_layer_input
from lmstream.engine.model.attention.attention_span import layer_types
from lmstream.engine.model.chunked_loss import CHUNK_LOGITS, ChunkedLossFunction
from lmstream.engine.model.fast_path import skip_packing_check
from lmstream.engine.model.layers import hidden_size, layers_of, set_checkpointing
from lmstream.engine.model.loss import LossOptions, ModelLoss
from lmstream.engine.model.placement import WeightFormat
from lmstream.engine.model.tiling import Tiling, tileable_modules
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model_transform import ModelSetup, prepare_model
from lmstream.engine.planning.fake_attention import FakeAttention
from lmstream.engine.planning.fake_device import CudaKernels, LiveBytes

ROUGH_VALUES = 25  # saved for each token, layer and unit of width; about what a Llama layer saves
_FEW_LAYERS = 12


@dataclass(frozen=True)
class Pass:
    """Everything but the model that decides the memory of one micro-batch's pass."""

    blocks: int
    length: int
    target_share: float  # of the tokens, for a model that predicts tokens
    packed: bool  # several texts share a block, and attention keeps them apart
    weights: WeightFormat
    precision: str
    checkpointing: bool
    offloading: bool  # the checkpointed layers' inputs go to main memory
    tile: int | None  # the tokens of a tile, if MLPs and norms are tiled
    sum_itemsize: int  # of the gradients' sums if those are in main memory, or else 0
    fast: bool  # train.fast_path
    device_type: str
    has_bf16: bool

    @property
    def targets(self) -> int:
        return max(1, round(self.blocks * self.length * self.target_share))

    @property
    def has_flash_attention(self) -> bool:
        return self.device_type == "cuda" and self.has_bf16 and self.precision != "fp32"


@dataclass(frozen=True)
class PassMemory:
    """The peak of a pass, above the weights and the optimizer's state."""

    first: int  # of a step's first pass, with the gradients that it has made by then
    later: int  # of a pass that adds to existing gradients, without those
    offloaded: int = 0  # what it holds in main memory
    untraced: str | None = None  # why a rough formula was used


def pass_memory(model: PreTrainedModel, config: Config, shape: Pass) -> PassMemory:
    """`model` is on the meta device, and is not changed."""
    try:
        with _quiet():
            return _trace(model, config, shape)
    except Exception as error:  # a family's code may fail in any way on tensors without values
        return rough_memory(model, shape, phrases.first_line(error))


def loss_bytes(model: PreTrainedModel, shape: Pass) -> int:
    """The temporary memory of the token loss: a chunk of logits, and any copies of the output layer."""
    if not isinstance(head := model.get_output_embeddings(), nn.Linear):
        return 0
    logits, half = shape.targets * len(head.weight), shape.precision != "fp32"
    if not shape.fast:
        return ModelLoss(model).temporary_bytes(shape.blocks * shape.length)
    chunk = logits // -(-logits // CHUNK_LOGITS[shape.device_type])
    capped = bool(getattr(model.config.get_text_config(), "final_logit_softcapping", None))
    padded = shape.device_type == "cuda" and len(head.weight) % 8 and not capped
    copies = 2 * (half and shape.weights.itemsize == 4) + shape.weights.itemsize * bool(padded)
    # Only an Ampere GPU or later adds a half-precision product to the fp32 gradient without a copy.
    adds_in_place = not half or (shape.device_type == "cuda" and shape.has_bf16)
    product = 2 * (chunk + head.weight.numel()) * (head.weight.requires_grad and not adds_in_place)
    return max(chunk * (12 if capped else 4 + 2 * half), product) + copies * head.weight.numel()


def _trace(model: PreTrainedModel, config: Config, shape: Pass) -> PassMemory:
    """Traces a few layers. Each layer that is left out holds as much as one of its kind that is traced."""
    layers = layers_of(model)
    stand_ins = _stand_ins(layers, layer_types(model.config.get_text_config(), len(layers)))
    depth = 1 + max(set(range(len(layers))) - stand_ins.keys(), default=-1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        short = _fake_copy(model, layers[depth:], config, shape)
        live = LiveBytes([*short.parameters(), *short.buffers()], repeats=3 if shape.tile else 1)
        kept = _first_layers(model, short, depth)
        offload = _FakeOffload(hidden_size(model), (kept or [short])[-1])
        for number in (each for each in stand_ins if each < depth):
            kept[number].forward = lambda hidden, *_, **__: hidden
        with live, _kernels(shape), _attention(model, shape).applied_to(short):
            # The peak comes in the forward pass, or at either end of the backward pass.
            with _autocast(shape):
                with (
                    _counting_by_layer(kept, live) as held,
                    offload.applied() if shape.offloading else nullcontext(),
                ):
                    loss = _forward(short, shape)
                before = live.by_label.copy()
            cached = before - live.by_label  # autocast's copies of weights, if nothing else needs them
            held = [each - offload.largest for each in held]  # a layer's output is the next one's input
            forward = live.take_peak() + sum(held[each] for each in stand_ins.values())
            left_out = sum(held[each] - cached[each + 1] for each in stand_ins.values())
            moments = _backward(short, loss, live, shape.sum_itemsize)
    gradients = sum(_gradient_bytes(layers[number], shape) for number in stand_ins)
    # Whatever the left-out layers hold is there until the backward pass has left the last traced layer.
    last = {id(each) for layer in kept[-1:] for each in layer.parameters()}
    top = max((number for number, (weight, _, _) in enumerate(moments) if weight in last), default=-1)
    first, later = [forward], [forward]
    for number, (_, peak, made) in enumerate(moments):
        first.append(peak + made + (max(left_out, gradients) if number <= top else gradients))
        later.append(peak + left_out * (number <= top))
    arriving = offload.largest  # the input of the layer below, during a layer's backward pass
    return PassMemory(max(first) + arriving, max(later) + arriving, offload.largest * (len(layers) - 1))


class _FakeTiling(Tiling):
    """The peaks come at the first tile and the last. The others only allocate, which is quicker to trace."""

    def run(self, forward: Callable[..., Any], tiles: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        [first] = super().run(forward, tiles[:1])
        between = [tile[0].to(first.dtype, copy=True) for tile in tiles[1:-1]]
        return [first, *between, *super().run(forward, tiles[-1:])]


@dataclass
class _FakeOffload:
    """Frees what `ActivationOffload` would move to main memory, and allocates it again when it is needed."""

    width: int
    last_layer: nn.Module
    is_collecting: bool = True
    largest: int = 0  # bytes

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The last traced layer stands for those below the real last one, so its input goes too."""
        with (
            self.last_layer.register_forward_hook(lambda *_: setattr(self, "is_collecting", False)),
            torch.autograd.graph.saved_tensors_hooks(self._pack, lambda restore: restore()),
        ):
            yield

    def _pack(self, saved: Tensor) -> Callable[[], Tensor]:
        if not (self.is_collecting and is_layer_input(saved, self.width)):
            return saved.detach().detach
        self.largest = max(self.largest, saved.nbytes)
        return partial(torch.empty, saved.shape, dtype=saved.dtype)


def _stand_ins(layers: list[nn.Module], types: list[str]) -> dict[int, int]:
    """By the index of each layer that need not be traced, that of a layer before it of its type and weights.

    The very first layer stands in for none, as it saves less if its input needs no gradient.
    """
    weights = [tuple((each.shape, each.requires_grad) for each in layer.parameters()) for layer in layers]
    kinds = list(zip(types, weights, strict=True))
    examples = {number: kinds.index(kinds[number], 1) for number in range(1, len(kinds))}
    depth = 1 + max(examples.values(), default=0)
    traced = set(range(depth))
    if depth > _FEW_LAYERS:  # a kind begins late, as where Gemma 4 reuses the last keys of the kind before
        last_of_kinds = {kind: number for number, kind in enumerate(kinds[:depth])}
        traced = {*examples.values(), *last_of_kinds.values()}
    return {number: example for number, example in examples.items() if number not in traced}


def _first_layers(model: PreTrainedModel, short: PreTrainedModel, depth: int) -> list[nn.Module]:
    """Finds the layers by name, since an encoder's may now outweigh what is left of a decoder's."""
    names = {id(each): name for name, each in model.named_modules()}
    return [short.get_submodule(names[id(layer)]) for layer in layers_of(model)[:depth]]


def _fake_copy(
    model: PreTrainedModel, dropped: list[nn.Module], config: Config, shape: Pass
) -> PreTrainedModel:
    """Copies a meta model to fake tensors without the `dropped` layers, and prepares it as `Engine` does."""
    gap, dtypes = nn.Identity(), shape.weights.dtypes(model)
    copies: dict[int, Any] = dict.fromkeys(map(id, dropped), gap) | {id(model.carried): {}}
    unused = {id(each) for layer in dropped for each in layer.parameters()}
    unused -= {
        id(each) for layer in layers_of(model) if id(layer) not in copies for each in layer.parameters()
    }
    for name, weight in model.named_parameters():
        if id(weight) not in unused:
            empty = torch.empty(weight.shape, dtype=dtypes.get(name, weight.dtype))
            copies[id(weight)] = nn.Parameter(empty, weight.requires_grad)
    for each in [*model.buffers(), *(value for module in model.modules() for value in vars(module).values())]:
        if isinstance(each, Tensor) and id(each) not in copies:
            copies[id(each)] = torch.empty(each.shape, dtype=each.dtype)
    short = copy.deepcopy(model, copies).train()
    for stack in [each for each in short.modules() if isinstance(each, nn.ModuleList) and gap in each]:
        del stack[list(stack).index(gap) :]
    prepare_model(short, ModelSetup(config, shape.weights, shape.precision, shape.fast, device=None))
    recomputing = {"context_fn": lambda: (ExitStack(), _kernels(shape))}
    if shape.checkpointing:
        set_checkpointing(short, True, **recomputing)
    if shape.tile:
        with LiveBytes([]), _autocast(shape):
            _FakeTiling(tileable_modules(short, shape.length), **recomputing).set_length(shape.tile)
    return short


def _autocast(shape: Pass) -> AbstractContextManager[None]:
    return torch.autocast("cpu", DTYPES[shape.precision], enabled=shape.precision != "fp32")


@contextmanager
def _kernels(shape: Pass) -> Iterator[None]:
    with ExitStack() as stack:
        if shape.device_type == "cuda":
            stack.enter_context(CudaKernels(shape.has_flash_attention))
        if not shape.packed:
            stack.enter_context(skip_packing_check())
        yield


def _attention(model: PreTrainedModel, shape: Pass) -> FakeAttention:
    return FakeAttention(
        model.config.get_text_config()._attn_implementation,
        packed=shape.packed,
        on_cuda=shape.device_type == "cuda",
        has_flash_attention=shape.has_flash_attention,
        dtype=DTYPES[shape.precision],
    )


@contextmanager
def _counting_by_layer(layers: list[nn.Module], live: LiveBytes) -> Iterator[list[int]]:
    """Labels each layer's tensors with its number from 1, and lists the bytes that each layer adds."""
    held = [0] * len(layers)

    def enter(layer: nn.Module, _: object) -> None:
        live.label = layers.index(layer) + 1
        held[live.label - 1] = -live.total

    def leave(*_: object) -> None:
        held[live.label - 1] += live.total
        live.label = 0

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave))
        yield held


def _forward(model: PreTrainedModel, shape: Pass) -> Tensor:
    tokens, head = torch.zeros(shape.blocks, shape.length, dtype=torch.long), model.get_output_embeddings()
    if head is None:  # the task has a small head of its own, and its blocks are padded
        outputs = model(input_ids=tokens, attention_mask=torch.ones_like(tokens))
        logits: Tensor = outputs.logits if "logits" in outputs else outputs.start_logits
        return logits.float().sum()
    inputs = {"input_ids": tokens, "use_cache": False} | ({"position_ids": tokens} if shape.packed else {})
    indices = torch.zeros(shape.targets, dtype=torch.long)
    if not shape.fast or type(head) is not nn.Linear:
        return ModelLoss(model).losses(LossOptions(), indices, indices, **inputs).sum()
    captured = []

    def capture(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        captured.append(args[0])
        return args[0][:, :0]

    with head.register_forward_pre_hook(capture):
        model(**inputs)
    hidden, temporary = captured[0].flatten(0, 1).index_select(0, indices), loss_bytes(model, shape)
    loss: Tensor = _LossBuffers.apply(hidden, head.weight, head.bias, temporary, *[None] * 3)  # type: ignore[no-untyped-call]
    return loss


class _LossBuffers(ChunkedLossFunction):
    """Allocates what the chunked loss would on the planned device, whose chunks are not the CPU's."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.factor = 1.0
        ctx.gradients = [
            torch.empty_like(each, dtype=torch.float32) if needed else None
            for each, needed in zip(args[:3], ctx.needs_input_grad, strict=False)
        ]
        torch.empty(args[3], dtype=torch.uint8)
        return torch.zeros(())


def _backward(
    model: PreTrainedModel, loss: Tensor, live: LiveBytes, sum_itemsize: int
) -> list[tuple[int, int, int]]:
    """Lists, as each gradient is made: its weight's id, the peak since the last, and the gradients so far."""
    moments, made = [], 0

    def on_gradient(weight: Tensor) -> None:
        nonlocal made
        if sum_itemsize:  # a gradient is added to its sum in parts, on the device
            torch.empty(chunk_bytes(weight.numel(), sum_itemsize), dtype=torch.uint8)
        moments.append((id(weight), live.take_peak(), made))
        made, weight.grad = made + weight.nbytes, None
        live.take_peak()  # or the next peak would count this gradient again

    for each in model.parameters():
        if each.requires_grad:
            each.register_post_accumulate_grad_hook(on_gradient)
    loss.backward()
    return [*moments, (0, live.take_peak(), made)]


def _gradient_bytes(module: nn.Module, shape: Pass) -> int:
    trained = sum(each.numel() for each in module.parameters() if each.requires_grad)
    return shape.weights.trained_itemsize * trained


def rough_memory(model: PreTrainedModel, shape: Pass, why: str) -> PassMemory:
    """A formula, for a model that cannot run on fake tensors for the reason `why`."""
    itemsize, width = DTYPES[shape.precision].itemsize, model.get_input_embeddings().weight.shape[1]
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None) or len(layers_of(model))
    moved = (depth - 1) * shape.offloading
    values = 2 * (depth - moved + ROUGH_VALUES) if shape.checkpointing else ROUGH_VALUES * (depth + 1)
    value_bytes = itemsize * width * shape.blocks * shape.length
    copies = 2 * model.num_parameters() * (shape.weights.itemsize > itemsize)  # autocast's
    later = values * value_bytes + copies + loss_bytes(model, shape)
    return PassMemory(later + _gradient_bytes(model, shape), later, 2 * moved * value_bytes, why)


@contextmanager
def _quiet() -> Iterator[None]:
    """torch logs a traceback for an operation that fails on fake tensors."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
