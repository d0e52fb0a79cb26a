"""What a checkpoint's files will hold, ready to be written now or from a copy."""

# MERGED: """A model's part of a checkpoint, as `transformers` or peft loads it."""
# MERGED: """Saves and restores a named map of stateful parts: tensors in safetensors, the rest in JSON."""
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lmstream.checkpoint.store import STATE, read_state, sealed
from lmstream.distributed.context import DistContext
from lmstream.distributed.parallel import full_tensor
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.formats import CHECKPOINT_FORMAT, to_json
from lmstream.model.lora import ADAPTER_WEIGHTS, adapter_settings, has_adapters, peft_key
from lmstream.model.probe import LogitProbe
from lmstream.model.side_files import LEFT_OUT
from lmstream.model.spec import ADAPTER_SETTINGS, ModelSpec
from lmstream.model.types import PreTrainedModel
from lmstream.model.weights import config_to_save, stored_dtype
from lmstream.run.journal import Journal
from lmstream.tokenizer.files import write_files

FILE_BYTES = 2 * 10**9  # bounds what is gathered, or leaves the device, at one time

TensorFile = tuple[str, dict[str, Tensor]]
Copy = Callable[[Sequence[Tensor]], list[Tensor]]
_OTHER_BYTES = 1 << 18  # an allowance for state.json and the other small files
PROBE = "probe.safetensors"


def plain_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach().to("cpu", copy=True) for each in tensors]


@dataclass(frozen=True)
class CheckpointContents:
    documents: dict[str, bytes] = field(default_factory=dict)
    tensor_files: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    dtype: torch.dtype | None = None  # that floating-point tensors are written in, if not their own

    def __or__(self, other: "CheckpointContents") -> "CheckpointContents":
        return CheckpointContents(self.documents | other.documents, self.tensor_files | other.tensor_files)

    def copied(self, sizes: range, copy: Copy = plain_copies) -> Self:
        """With the tensors of so many bytes in main memory, where training cannot change them."""
        files = {name: dict(tensors) for name, tensors in self.tensor_files.items()}
        places = [
            (file, key) for file in files.values() for key, each in file.items() if each.nbytes in sizes
        ]
        for (file, key), each in zip(places, copy([file[key] for file, key in places]), strict=True):
            file[key] = each
        return replace(self, tensor_files=files)

    def gathered(self, dist: DistContext) -> Iterator[TensorFile]:
        """Whole tensors, a file at a time. Every process must go through all; the leader gets them."""
        for name, tensors in self.tensor_files.items():
            wholes = ((key, full_tensor(each.detach(), dist)) for key, each in tensors.items())
            yield name, {key: self._stored(each) for key, each in wholes if dist.is_main}

    def write(self, folder: Path, gathered: Iterator[TensorFile]) -> None:
        for name, tensors in gathered:
            save_file(tensors, folder / name, metadata={"format": "pt"})
            tensors.clear()  # before the next are gathered
        write_files(self.documents, folder)

    def _stored(self, tensor: Tensor) -> Tensor:
        return tensor.to(
            "cpu", self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype
        ).contiguous()


def bounded_groups(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = []
    room = -1
    for key, tensor in tensors.items():
        size = tensor.numel() * tensor.element_size()
        if size > room:
            groups.append({})
            room = FILE_BYTES
        groups[-1][key], room = tensor, room - size
    return groups


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Each value is a tensor, or something that JSON holds."""

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        """The tensors are views of files that rotation deletes: copy them."""


def parts_contents(parts: Mapping[str, Stateful], facts: Mapping[str, Any]) -> CheckpointContents:
    document, files = {"format": CHECKPOINT_FORMAT, **facts}, {}
    for name, part in parts.items():
        state = part.state_dict()
        tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
        document[name] = {key: value for key, value in state.items() if key not in tensors}
        for number, group in enumerate(bounded_groups(tensors), 1):
            files[f"{name}-{number:05d}.safetensors"] = group
    return CheckpointContents({STATE: to_json(document, indent=2).encode()}, files)


def restore_parts(folder: Path | None, parts: Mapping[str, Stateful]) -> None:
    """Without a checkpoint, they stay as they were made."""
    if not folder:
        return
    document = read_state(folder)
    for name, part in parts.items():
        state = dict(document[name])
        for path in folder.glob(f"{name}-*.safetensors"):
            state |= load_file(path)
        part.load_state_dict(state)


def model_contents(
    model: PreTrainedModel, spec: ModelSpec, dtype: torch.dtype = torch.float32
) -> CheckpointContents:
    config, tensors = config_to_save(model, spec, dtype), _distinct_tensors(model)
    documents = spec.side_files | {"config.json": config.to_json_string().encode()}
    if left_out := left_out_of(model, spec):
        documents[LEFT_OUT] = to_json(left_out, indent=2).encode()
    groups = bounded_groups(tensors)
    if len(groups) == 1:
        return CheckpointContents(documents, {"model.safetensors": tensors}, dtype)
    files = {
        f"model-{number:05d}-of-{len(groups):05d}.safetensors": each for number, each in enumerate(groups, 1)
    }
    index = {
        "metadata": {"total_size": dtype.itemsize * sum(each.numel() for each in tensors.values())},
        "weight_map": {key: name for name, group in files.items() for key in group},
    }
    return CheckpointContents(
        documents | {"model.safetensors.index.json": to_json(index, indent=2).encode()}, files, dtype
    )


def adapter_contents(model: PreTrainedModel, base: Path) -> CheckpointContents:
    trained = {peft_key(name): each for name, each in model.named_parameters() if each.requires_grad}
    return CheckpointContents({ADAPTER_SETTINGS: adapter_settings(model, base)}, {ADAPTER_WEIGHTS: trained})


def left_out_of(model: PreTrainedModel, spec: ModelSpec) -> list[str]:
    """What the base model had, and this one's checkpoints and exports lack."""
    parts = [*(f"the weights {name}" for name in model.unused_weights), *spec.left_out]
    return [each for each in dict.fromkeys(parts) if each not in spec.side_files]


def probe_contents(probe: LogitProbe | None) -> CheckpointContents:
    return CheckpointContents({}, {PROBE: {"tokens": probe.tokens, "logits": probe.logits}} if probe else {})


def read_probe(checkpoint: Path) -> LogitProbe | None:
    return LogitProbe(**load_file(checkpoint / PROBE)) if (checkpoint / PROBE).exists() else None


def write_base(model: PreTrainedModel, spec: ModelSpec, to: Path) -> None:
    """What LoRA's adapters go on top of: in the dtype that it came in, unless that would round it."""
    name = stored_dtype(spec)
    dtype = getattr(torch, name)
    lossless = all(
        torch.equal(each, each.to(dtype).float())
        for each in model.state_dict().values()
        if each.is_floating_point()
    )
    contents = model_contents(model, spec, dtype if lossless else torch.float32)
    with sealed(to) as folder:
        contents.write(folder, contents.gathered(DistContext()))
        (folder / STATE).write_text(to_json({"format": CHECKPOINT_FORMAT, "step": 0, "base_dtype": name}))


def _distinct_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """A tied weight is stored once, under its first name."""
    weights = dict(model.named_parameters())
    aliases = dict(model.named_parameters(remove_duplicate=False)).keys() - weights.keys()
    return {name: each for name, each in model.state_dict().items() if name not in aliases}


def checkpoint_bytes(engine: Engine, optimizer: str) -> int:
    memory, side_files = MemoryEstimate.of(engine, optimizer), engine.task.spec.side_files
    others = memory.optimizer_bytes + LogitProbe.max_bytes(engine.task.spec.tokenizer) + _OTHER_BYTES
    if has_adapters(engine.model):
        return 4 * memory.trained.total + others
    return 4 * memory.weights + sum(map(len, side_files.values())) + others


@dataclass(frozen=True)
class Snapshot:
    engine: Engine
    base: Path  # of a LoRA run
    base_dtype: str
    parts: Mapping[str, Stateful]
    journal: Journal

    @property
    def size(self) -> int:
        return checkpoint_bytes(self.engine, self.journal.config.train.optimizer)

    def contents(self, step: int, logged_step: int) -> CheckpointContents:
        """Of the live tensors, and so good only until the next step."""
        model = self.engine.model
        self.engine.parallel.zero_grad()
        facts = {"step": step, "base_dtype": self.base_dtype, "rollbacks": len(self.journal.rollbacks)}
        facts["logged_step"] = logged_step  # by which a later start sees that metrics.jsonl has lost records
        weights = (
            adapter_contents(model, self.base)
            if has_adapters(model)
            else model_contents(model, self.engine.task.spec)
        )
        return weights | probe_contents(self.engine.probe()) | parts_contents(self.parts, facts)
