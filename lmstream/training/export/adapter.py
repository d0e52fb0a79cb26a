"""Exports a LoRA run's adapter for the original base model, and verifies it there with plain peft."""

import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import save_file

from lmstream.base import phrases
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.formats import to_json
from lmstream.data.tokenizer.files import write_files
from lmstream.engine.model.adapter_names import moving, text_paths
from lmstream.engine.model.lora import ADAPTER_WEIGHTS, attach_adapters, load_with_peft, trained_tokens
from lmstream.engine.model.positions import BASE_CONFIG, with_positions_of
from lmstream.engine.model.probe import LogitProbe
from lmstream.engine.model.spec import ADAPTER_SETTINGS, load_model_config
from lmstream.engine.model.towers import attach_towers
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.weights import map_weights
from lmstream.engine.tasks.task import Task
from lmstream.training.export.adapter_weights import AdapterWeights, NotLowRankError
from lmstream.training.export.base_model import BaseModel, initial_adapters
from lmstream.training.export.model_folder import verified_logits

_MERGED = "export the merged model with --format hf"


def write_adapter(task: Task, base: BaseModel, folder: Path) -> None:
    """If the run began from an adapter, the one that is written holds both. One model is loaded at a time."""
    spec = task.spec
    assert spec.adapter
    settings = json.loads(Path(spec.adapter, ADAPTER_SETTINGS).read_bytes())
    earlier = [_read_initial(task, base, prefix) for prefix in initial_adapters(Path(spec.name))]
    model = task.objective.load(merge=False)
    expected, *_ = verified_logits(model, spec)
    attach_towers(model)
    weights = AdapterWeights.of(model).after(earlier, model, settings["lora_alpha"])
    own_paths = text_paths(model)
    is_misnamed = bool(model.missed_by_peft)
    del model

    original = _load_base(task, base, len(spec.tokenizer.pretrained))
    # An older run may have trained only the text part of its base, as a class of its own.
    weights = weights.renamed(moving(own_paths, text_paths(original)))
    settings |= weights.settings() | {
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "inference_mode": True,
        # Unlike a `task_type`, this makes AutoPeftModel load the base in its own class.
        "auto_mapping": {
            "base_model_class": type(original).__name__,
            "parent_library": type(original).__module__,
        },
    }
    name_in_file = _published_names(original) if is_misnamed else str
    tensors = {name_in_file(name): each for name, each in weights.tensors().items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    if stretched := with_positions_of(load_model_config(base.download()), spec.config):
        stretched.save_pretrained(folder / BASE_CONFIG)
    write_files(spec.side_files | {ADAPTER_SETTINGS: f"{to_json(settings, indent=2)}\n".encode()}, folder)
    _check_in_peft(original, folder, expected, base)


def loading_advice(folder: Path) -> str | None:
    """Says how to load an adapter that needs its base stretched. peft's own files cannot record that."""
    if not (folder / BASE_CONFIG).is_dir():
        return None
    return (
        "this adapter needs its base's positions stretched, which peft does not do by itself: load the base"
        f' with `config=AutoConfig.from_pretrained(ADAPTER, subfolder="{BASE_CONFIG}")`, then the adapter'
    )


def _read_initial(task: Task, base: BaseModel, prefix: str) -> AdapterWeights:
    """peft reads it, as when the run began: it may be from an earlier transformers, with unfused experts."""
    with tempfile.TemporaryDirectory() as folder:
        for name in (ADAPTER_SETTINGS, ADAPTER_WEIGHTS):
            Path(folder, name).symlink_to(Path(task.spec.name, prefix + name).absolute())
        model = _load_base(task, base, max(trained_tokens(Path(folder)), default=0) + 1)
        try:
            attach_adapters(model, folder)
            return AdapterWeights.of(model)
        except NotLowRankError as error:
            raise InputError(
                f"the adapter that the run began from is {error}, which cannot be joined with the run's",
                _MERGED,
            ) from error
        except InputError as error:
            raise _not_written(base, "peft cannot load the adapter that the run began from") from error


def _load_base(task: Task, base: BaseModel, tokens: int) -> PreTrainedModel:
    """Loads the base in its published class. As AutoPeftModel does, it makes room for all `tokens`."""
    with _refusing(base, "transformers cannot load it"):
        folder = base.download()
        config = load_model_config(folder)
        config = with_positions_of(config, task.spec.config) or config
        config.num_labels = task.spec.config.num_labels
        model, _ = map_weights(folder, task.objective.auto_class, config)
        if tokens > len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


def _check_in_peft(model: PreTrainedModel, folder: Path, expected: LogitProbe, base: BaseModel) -> None:
    with _refusing(base, "peft cannot load it"):
        _, unused, empty = load_with_peft(model, folder)
        distance = expected.mismatch(model)
    if unused:
        raise _not_written(base, f"peft ignores {phrases.count(len(unused), 'tensor')}, such as {unused[0]}")
    if empty:
        count = phrases.count(len(empty), "weight")
        raise _not_written(base, f"peft creates {count} that the adapter lacks, such as {empty[0]}")
    if distance:
        raise _not_written(base, f"it gives logits that are {distance:.1%} off the run's")


def _published_names(model: PreTrainedModel) -> Callable[[str], str]:
    """peft renames an adapter's keys as if they came from the Hub. That garbles others, as in Laguna."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    reverse = [each.reverse_transform() for each in reversed(rules)]
    return lambda name: rename_source_key(name, reverse, [])[0] if ".lora_" in name else name


@contextmanager
def _refusing(base: BaseModel, problem: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # the loaders of peft and transformers raise exceptions of any type
        if isinstance(error, LmstreamError) and not isinstance(error, InputError):
            raise  # such as a failed download
        raise _not_written(base, f"{problem}: {phrases.first_line(error)}") from error


def _not_written(base: BaseModel, problem: str) -> InputError:
    return InputError(
        f"the adapter was not written, because on {base.name} {problem}",
        f"name the original base model as --base, or {_MERGED}",
    )
