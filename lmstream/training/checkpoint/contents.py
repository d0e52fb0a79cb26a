"""Collects a checkpoint's files in memory, and restores the trainer's parts from them.

The model is stored as `transformers` or peft loads it. Every other part stores its tensors in safetensors
files, and the rest of its state in state.json.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lmstream.base.formats import CHECKPOINT_FORMAT, to_json
from lmstream.base.threads import in_background
from lmstream.data.tokenizer.files import write_files
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.distributed.parallel import full_tensor
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.engine.model.layout import LAYOUT
from lmstream.engine.model.lora import ADAPTER_WEIGHTS, adapter_settings, has_adapters, peft_key
from lmstream.engine.model.probe import LogitProbe
from lmstream.engine.model.saving import config_to_save, name_files, split_into_files
from lmstream.engine.model.side_files import LEFT_OUT
from lmstream.engine.model.spec import ADAPTER_SETTINGS, ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.weights import stored_dtype, tied_names
from lmstream.run.checkpoint_store import STATE, new_checkpoint, read_state
from lmstream.run.journal import Journal

PROBE = "probe.safetensors"
INITIAL = "initial_"  # in a LoRA run's base, marks the files of the adapter that the run began from
_OTHER_BYTES = 1 << 18  # an allowance for state.json and the other small files
_LAYOUT_BYTES = 100  # for each tensor of the base model

TensorFiles = Iterator[tuple[str, dict[str, Tensor]]]  # each file's name, and its tensors
Copy = Callable[[Sequence[Tensor]], list[Tensor]]


def cpu_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach().to("cpu", copy=True) for each in tensors]


@dataclass(frozen=True)
class CheckpointContents:
    """The files of a checkpoint, by name, before they are written. `|` combines two sets of files."""

    documents: dict[str, bytes] = field(default_factory=dict)
    tensor_files: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    def __or__(self, other: "CheckpointContents") -> "CheckpointContents":
        return CheckpointContents(self.documents | other.documents, self.tensor_files | other.tensor_files)

    def copied(self, sizes: range, copy: Copy = cpu_copies) -> Self:
        """Copies the tensors whose size in bytes is in `sizes` to the CPU, so training cannot alter them."""
        files = {name: dict(tensors) for name, tensors in self.tensor_files.items()}
        slots = [(file, key) for file in files.values() for key in file if file[key].nbytes in sizes]
        for (file, key), each in zip(slots, copy([file[key] for file, key in slots]), strict=True):
            file[key] = each
        return replace(self, tensor_files=files)

    def gathered(self, dist: DistContext, copy: bool = False) -> TensorFiles:
        """Gathers the full tensors on rank 0, one file at a time. Every rank must iterate to the end."""
        for name, tensors in self.tensor_files.items():
            full = ((key, full_tensor(each.detach(), dist)) for key, each in tensors.items())
            yield name, {key: each.to("cpu", copy=copy).contiguous() for key, each in full if dist.is_main}

    def write(self, folder: Path, gathered: TensorFiles) -> None:
        for name, tensors in gathered:
            save_file(tensors, folder / name, metadata={"format": "pt"})
            tensors.clear()  # free this file's tensors before gathering the next
        write_files(self.documents, folder)


class Stateful(Protocol):
    """A part of the trainer, such as the optimizer, whose state is saved in checkpoints."""

    def state_dict(self) -> dict[str, Any]:
        """Each value must be a tensor, or serializable as JSON."""

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        """Must copy the tensors, which are memory-mapped from files that rotation will delete."""


@dataclass(frozen=True)
class CheckpointSource:
    """Holds everything that a checkpoint stores, and collects its current state for each save."""

    engine: Engine
    base: Path  # the folder of a LoRA run's base model
    base_dtype: str
    parts: Mapping[str, Stateful]
    journal: Journal

    def __post_init__(self) -> None:
        # The carried tensors may be mapped from a checkpoint, which rotation will delete.
        model = self.engine.model
        is_needed = self.engine.dist.is_main and not has_adapters(model)  # LoRA's base holds them already
        device = "cpu" if is_needed else "meta"
        model.carried = {name: each.to(device, copy=True) for name, each in model.carried.items()}
        model.towers = {}

    @property
    def size(self) -> int:
        memory = MemoryEstimate.of(self.engine, self.journal.config.train.optimizer)
        return checkpoint_bytes(self.engine, memory)

    def contents(self, step: int, logged_step: int) -> CheckpointContents:
        """Returns the files for `step`. They refer to the live tensors, which the next step will change."""
        model, spec = self.engine.model, self.engine.task.spec
        self.engine.parallel.zero_grad()
        metadata = {"step": step, "base_dtype": self.base_dtype, "rollbacks": len(self.journal.rollbacks)}
        metadata["logged_step"] = logged_step  # lets a resume detect that metrics.jsonl has lost records
        metadata["weights"] = self.engine.weights.name  # the export needs it to reproduce the probe
        metadata["precision"] = self.engine.device.precision  # and this, to round as the run did
        if has_adapters(model):
            weights = adapter_contents(model, self.base)
        else:
            weights = model_contents(model, spec, _distinct_tensors(model) | self.engine.parallel.masters)
        return weights | probe_contents(self.engine.probe()) | parts_contents(self.parts, metadata)


def checkpoint_bytes(engine: Engine, memory: MemoryEstimate) -> int:
    """Estimates the size of one checkpoint on disk."""
    side_files = engine.task.spec.side_files
    others = memory.optimizer_bytes + LogitProbe.max_bytes(engine.task.spec.tokenizer) + _OTHER_BYTES
    if has_adapters(engine.model):
        return 4 * memory.trained.total + others
    carried = sum(each.nbytes for each in engine.model.carried.values())
    layout = _LAYOUT_BYTES * len(engine.model.layout.tensors) if engine.model.layout else 0
    return memory.weight_bytes + carried + layout + sum(map(len, side_files.values())) + others


def parts_contents(parts: Mapping[str, Stateful], metadata: Mapping[str, Any]) -> CheckpointContents:
    document, files = {"format": CHECKPOINT_FORMAT, **metadata}, {}
    for name, part in parts.items():
        state = part.state_dict()
        tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
        document[name] = {key: value for key, value in state.items() if key not in tensors}
        for number, group in enumerate(split_into_files(tensors.items()), 1):
            files[f"{name}-{number:05d}.safetensors"] = group
    return CheckpointContents({STATE: to_json(document, indent=2).encode()}, files)


def restore_parts(folder: Path | None, parts: Mapping[str, Stateful]) -> None:
    """Loads each part's state from the checkpoint in `folder`. A part that it lacks stays as it is."""
    document = read_state(folder) if folder else {}
    for name, part in parts.items():
        if folder and name in document:
            state = dict(document[name])
            for path in folder.glob(f"{name}-*.safetensors"):
                state |= load_file(path)
            part.load_state_dict(state)


def model_contents(model: PreTrainedModel, spec: ModelSpec, tensors: dict[str, Tensor]) -> CheckpointContents:
    """A folder that `transformers` loads. Its config has the dtype of the largest of the `tensors`."""
    config = config_to_save(model, spec, max(tensors.values(), key=torch.numel).dtype)
    documents = spec.side_files | {"config.json": config.to_json_string().encode()}
    if left_out := left_out_parts(model, spec):
        documents[LEFT_OUT] = to_json(left_out, indent=2).encode()
    if model.layout:
        documents[LAYOUT] = model.layout.to_bytes()
    groups = list(split_into_files((tensors | model.carried).items()))
    sizes = [{key: each.numel() * each.element_size() for key, each in group.items()} for group in groups]
    names, index = name_files(sizes)
    return CheckpointContents(documents | index, dict(zip(names, groups, strict=True)))


def adapter_contents(model: PreTrainedModel, base: Path) -> CheckpointContents:
    trained = {peft_key(name): each for name, each in model.named_parameters() if each.requires_grad}
    return CheckpointContents({ADAPTER_SETTINGS: adapter_settings(model, base)}, {ADAPTER_WEIGHTS: trained})


def left_out_parts(model: PreTrainedModel, spec: ModelSpec) -> list[str]:
    """Lists the base model's weights and files that checkpoints and exports leave out."""
    parts = [*(f"the weights {name}" for name in model.unused_weights), *spec.left_out]
    return [each for each in dict.fromkeys(parts) if each not in spec.side_files]


def probe_contents(probe: LogitProbe | None) -> CheckpointContents:
    return CheckpointContents({}, {PROBE: {"tokens": probe.tokens, "logits": probe.logits}} if probe else {})


def read_probe(checkpoint: Path) -> LogitProbe | None:
    return LogitProbe(**load_file(checkpoint / PROBE)) if (checkpoint / PROBE).exists() else None


def write_lora_base(
    model: PreTrainedModel, spec: ModelSpec, trained: Collection[str], to: Path
) -> Future[None]:
    """Writes a LoRA run's base model as it was loaded, and in its original dtype wherever that loses nothing.

    The `trained` weights may be rounded, since each checkpoint stores them exactly, beside the adapters.
    The model may change once this returns. The checksums and the sync to disk follow in the background.
    """
    name, tensors = stored_dtype(spec), _distinct_tensors(model)
    dtype = getattr(torch, name)
    for key, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.element_size() > dtype.itemsize:
            rounded = tensor.to(dtype)
            tensors[key] = rounded if key in trained or torch.equal(tensor, rounded.float()) else tensor
    contents = model_contents(model, spec, tensors) | CheckpointContents(_initial_adapters(spec))
    with ExitStack() as stack:
        folder = stack.enter_context(new_checkpoint(to))
        contents.write(folder, contents.gathered(DistContext()))
        (folder / STATE).write_text(to_json({"format": CHECKPOINT_FORMAT, "step": 0, "base_dtype": name}))
        return in_background(stack.pop_all().close, "storing the base model")


def _initial_adapters(spec: ModelSpec) -> dict[str, bytes]:
    """The adapter that was merged into this base. Each one that came before it has the prefix once more."""
    if not spec.adapter:
        return {}
    paths = [Path(spec.adapter, name) for name in (ADAPTER_SETTINGS, ADAPTER_WEIGHTS)]
    paths += Path(spec.name).glob(f"{INITIAL}*adapter_*")
    return {INITIAL + path.name: path.read_bytes() for path in paths}


def _distinct_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """Returns the state dict, with each tied weight only under its first name."""
    aliases = tied_names(model)
    return {name: each for name, each in model.state_dict().items() if name not in aliases}
