"""Loads a model's weights, in the class that the model was published in."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers import GenerationConfig, PreTrainedConfig

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.base.lfs import check_no_lfs_pointers
from lmstream.data.tokenizer import hub
from lmstream.data.tokenizer.files import ROLES
from lmstream.engine.model.dequantize import (
    check_not_quantized,
    dequantizing,
    is_quantized,
    without_quantization,
)
from lmstream.engine.model.layout import Layout
from lmstream.engine.model.load_errors import WORKING_FAMILY, loading
from lmstream.engine.model.lora import attach_adapters
from lmstream.engine.model.positions import with_positions_of
from lmstream.engine.model.side_files import is_checkpoint
from lmstream.engine.model.spec import ModelSpec, read_config
from lmstream.engine.model.towers import detach_towers, find_towers, tower_tensors
from lmstream.engine.model.transfer import add_token_rows, with_vocabulary
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.vocabulary import with_settings
from lmstream.engine.model.weight_files import Target, WeightFiles, find_targets

_DROPOUT_SETTING = re.compile(r"dropout|pdrop|layerdrop")
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_READ_WITH_WEIGHTS = ("model*.safetensors*", "adapter_*", "generation_config.json")
_WHOLE_MODEL = "set model.name to a whole model of a kind that the task trains"
# transformers zeroes these families' padding embedding at every load, so training must not change it.
_ZEROED_PADDING_ROW = ("funnel", "youtu")


@dataclass(frozen=True)
class LoadReport:
    """How a model's files matched its class."""

    files: WeightFiles
    targets: Mapping[str, Target]  # by stored name; a tensor that the class has no place for is absent
    shapes: Mapping[str, torch.Size]  # of the model's tensors
    tied: list[str]  # the further names of tied weights
    missing: list[str]  # the model's weights that the files lack, other than a tower's
    mismatched: list[str]  # those that the files hold in another shape
    missing_in_towers: list[str]  # some fine-tunes are published without their base's towers


def open_model(
    spec: ModelSpec, auto_class: Any, config: PreTrainedConfig, new_head: bool, merge: bool = True
) -> PreTrainedModel:
    """Builds the model with its weights memory-mapped, in their stored dtype. `Placement` then copies them.

    With `new_head`, weights outside the body may be missing. Without `merge`, the spec's adapters stay
    separate, and `model.merge_adapters` merges them. The model also gets these attributes:

    - `new_weights` names the weights that were newly initialized.
    - `carried` has the tensors that never train, but that checkpoints and exports hold: those of towers, and
      those that transformers does not load.
    - `layout` lists the base model's tensors, unless the model is of another class than its base.
    - `absent_weights` names those of a tower that the base model was published without.
    - `unused_weights` names the stored modules that are not carried, such as another task's head.
    - `missed_by_peft` names the adapters that peft alone would not have loaded.
    """
    auto_class = model_class(auto_class, config)
    report = None
    missed: list[str] = []
    source_vocab = spec.source_vocab
    if spec.from_scratch:
        with loading(f"the architecture of {spec.name}", _WHOLE_MODEL):
            model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False).eval()
    else:
        stored = with_settings(config, source_vocab.settings) if source_vocab else config
        model, report = _load_pretrained(spec.name, auto_class, stored, new_head)
    if spec.added_tokens and _count_embeddings(model, spec.name) >= _rows_needed(spec):
        add_token_rows(model, spec.added_tokens)  # first, as an adapter may hold trained values for them
    if spec.adapter and not spec.from_scratch:
        missed = attach_adapters(model, spec.adapter)
        if merge:
            model.merge_adapters(torch.float32)
    if source_vocab:
        model = with_vocabulary(model, config, source_vocab, spec.tokenizer)
        _restore_fp32_buffers(model, auto_class)
    embeddings = _count_embeddings(model, spec.name)
    if max(_rows_needed(spec) - 1, *spec.added_tokens, 0) >= embeddings:
        raise InputError(
            f"the tokenizer of {spec.name} has {spec.tokenizer.size:,} ids,"
            f" but the model has only {embeddings:,} embeddings",
            "put the tokenizer that it was trained with beside it, and name this one as model.tokenizer",
        )
    # The model's own generation settings are copied as a file; transformers refuses to save some of them.
    model.generation_config = GenerationConfig()
    model.auto_class, model.missed_by_peft = auto_class, missed
    model.new_weights = sorted([*report.missing, *report.mismatched]) if report else []
    model.absent_weights = set(report.missing_in_towers) if report else set()
    model.layout, model.unused_weights = None, []
    detach_towers(model)
    if report:
        with loading(f"the weights of {spec.name}", _WHOLE_MODEL):
            _carry_the_rest(model, Path(spec.name), report)
    return model


def model_class(auto_class: Any, config: PreTrainedConfig) -> Any:
    """Returns the auto class that loads the whole model: the causal one may load only its text part."""
    if auto_class is not transformers.AutoModelForCausalLM:
        return auto_class
    from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

    whole = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)
    is_whole = whole and whole in (config.architectures or [whole]) and not config.is_encoder_decoder
    return transformers.AutoModelForMultimodalLM if is_whole else auto_class


def freeze_padding_row(model: PreTrainedModel) -> None:
    """Call it once the model is on its device."""
    embeddings = model.get_input_embeddings()
    is_trained = model.config.model_type in _ZEROED_PADDING_ROW and embeddings.weight.requires_grad
    if is_trained and (row := embeddings.padding_idx) is not None:
        rows = torch.tensor([row])
        embeddings.weight.register_hook(lambda grad: grad.index_fill(0, rows.to(grad.device), 0))


def _restore_fp32_buffers(model: PreTrainedModel, auto_class: Any) -> None:
    """Building a model in half precision also rounds the tables that it computes, such as Gemma's scale."""
    if not (_has_half(model.buffers()) and _has_half(model.parameters())):
        return
    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        exact = auto_class.from_config(model.config, dtype=torch.float32, trust_remote_code=False)
    computed, stored = dict(exact.named_buffers()), exact.state_dict().keys()
    for name, buffer in model.named_buffers():
        if buffer.dtype in _HALF_DTYPES:
            buffer.data = (buffer if name in stored else computed.get(name, buffer)).float()


def _has_half(tensors: Iterable[torch.Tensor]) -> bool:
    return any(each.dtype in _HALF_DTYPES for each in tensors)


def _rows_needed(spec: ModelSpec) -> int:
    """Counts the base's ids, without special ones at the end that text does not use.

    The text-only Gemma 3 has no embedding for its tokenizer's last token, which stands for an image.
    """
    pretrained = spec.tokenizer.pretrained
    in_use = {getattr(pretrained, f"{role}_id") for role in ROLES}
    template = str(pretrained.chat_template)
    tokens = pretrained.added_tokens_decoder.items()
    unused = {number for number, each in tokens if each.special and each.content not in template} - in_use
    size = min(spec.added_tokens, default=spec.tokenizer.size)
    while size - 1 in unused:
        size -= 1
    return size


def _count_embeddings(model: PreTrainedModel, name: str) -> int:
    try:
        return len(model.get_input_embeddings().weight)
    except (AttributeError, NotImplementedError):
        raise InputError(
            f"{name} is a {type(model).__name__}, which has no one table of token embeddings", WORKING_FAMILY
        ) from None


def _load_pretrained(
    name: str, auto_class: Any, config: PreTrainedConfig, new_head: bool
) -> tuple[PreTrainedModel, LoadReport]:
    check_not_quantized(name, config)
    with loading(f"the weights of {name}", _WHOLE_MODEL):
        hub.download_weights(name)
        check_no_lfs_pointers(hub.weight_files(name))
        model, report = map_weights(name, auto_class, config=config, ignore_mismatched_sizes=True)
    new = sorted([*report.missing, *report.mismatched])
    # The body is recognized by its layers and embeddings, since T5's has no single prefix.
    body_types = (torch.nn.ModuleList, torch.nn.Embedding)
    paths = [path for path, each in model.named_modules() if isinstance(each, body_types)]
    body = tuple({f"{path.split('.')[0]}." for path in [model.base_model_prefix, *paths]})
    if missing := [key for key in new if not new_head or (key.startswith(body) and ".pooler." not in key)]:
        in_head = not missing[0].startswith(body)
        if report.mismatched and not model.get_output_embeddings() and in_head:
            raise InputError(
                f"the head of {name} has another number of labels than data.labels", "leave data.labels out"
            )
        raise InputError(
            f"{name} lacks weights that a {type(model).__name__} needs",
            phrases.listing(missing),
            _WHOLE_MODEL,
        )
    return model, report


def map_weights(
    name: str, auto_class: Any, config: PreTrainedConfig | None = None, **options: Any
) -> tuple[PreTrainedModel, LoadReport]:
    """`from_pretrained` with each tensor in its stored dtype, so that it only maps the files.

    It loads the model's published class, and dequantizes MXFP4 and FP8.
    """
    files = WeightFiles.of(name, read_config(name))
    config = config or without_quantization(files.config)
    auto_class = model_class(auto_class, config)
    # With `use_kernels`, `train()` and `eval()` would fetch kernel code from the Hub on a GPU.
    options |= {"output_loading_info": True, "trust_remote_code": False, "use_kernels": False}
    options["local_files_only"] = bool(files.paths) and hub.is_up_to_date(name, *_READ_WITH_WEIGHTS)
    for dtype in dict.fromkeys([_main_dtype(files), torch.float32]):
        given = dequantizing(config, files.config) if is_quantized(files.config) else config
        model, info = auto_class.from_pretrained(name, config=given, dtype=dtype, **options)
        targets = find_targets(model, files.headers)
        if _restore_stored_dtypes(model, files, targets, dtype):
            break
    _restore_fp32_buffers(model, auto_class)
    missing, in_towers = set(info["missing_keys"]), tower_tensors(find_towers(model)).keys()
    shapes = {key: each.shape for key, each in model.state_dict().items()}
    mismatched = [key for key, *_ in info["mismatched_keys"]]
    tied = sorted(tied_names(model))
    return model, LoadReport(
        files, targets, shapes, tied, sorted(missing - in_towers), mismatched, sorted(missing & in_towers)
    )


def tied_names(model: PreTrainedModel) -> set[str]:
    """The names of tied weights, other than the first of each."""
    return dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()


def _main_dtype(files: WeightFiles) -> torch.dtype:
    sizes = Counter[torch.dtype]()
    for each in files.headers.values():
        sizes[each.dtype] += each.numel() * each.is_floating_point()
    main = max(sizes, key=sizes.__getitem__, default=torch.float32)
    return main if main in _HALF_DTYPES else torch.float32


def _restore_stored_dtypes(
    model: PreTrainedModel, files: WeightFiles, targets: Mapping[str, Target], dtype: torch.dtype
) -> bool:
    """Reads again the tensors that loading has cast to `dtype`. Returns False if one must stay rounded."""
    state = model.state_dict(keep_vars=True)
    cast = {
        name: target
        for name, target in targets.items()
        if state[target.name].dtype == dtype != files.headers[name].dtype
        and files.headers[name].dtype in (torch.float32, *_HALF_DTYPES)
    }
    for name, stored in files.read({name for name, target in cast.items() if target.is_copy}).items():
        if stored.shape == (tensor := state[cast[name].name]).shape:
            tensor.data = stored
    return all(target.is_copy for target in cast.values())


def _carry_the_rest(model: PreTrainedModel, source: Path, report: LoadReport) -> None:
    """Gives the model its base's layout, and the stored tensors that it has no place for."""
    files, state = report.files, model.state_dict()
    for name in model.absent_weights:
        del model.carried[name]
    unloaded = files.headers.keys() - report.targets.keys()
    # A new head makes another class of model, whose names and tensors are not the base's.
    is_same_class = type(model).__name__ in (files.config.architectures or [type(model).__name__])
    if is_same_class and (files.config.architectures or not report.missing):
        model.layout = Layout.read(source) if is_checkpoint(source) else Layout.of(files.headers)
    if not model.layout:
        model.unused_weights = _outermost_modules(model, unloaded)
        return
    resized = {name for name, each in state.items() if report.shapes.get(name, each.shape) != each.shape}
    old_sizes = {report.shapes[name][0] for name in resized}
    # Such as the output layer of a head that predicts further tokens, which has the old vocabulary.
    stale = {name for name in unloaded if old_sizes & set(files.headers[name].shape[:1])}
    model.carried |= files.read(unloaded - stale)
    lost = unloaded - model.carried.keys()
    model.unused_weights = sorted(lost)
    # An adapter that trains the head unties it. The export must then store it, though the base did not.
    untied = (state.keys() & report.tied) - tied_names(model)
    if resized or lost or untied or model.new_weights:
        targets = find_targets(model, model.layout.tensors)
        reshaped = [name for name, each in targets.items() if each.name in {*resized, *report.mismatched}]
        unstored = {*report.missing, *untied} - {each.name for each in targets.values()}
        added = {name: state[name] for name in sorted(unstored)}
        model.layout = model.layout.changed(reshaped, added, lost)


@torch.no_grad()
def copy_saved_weights(folder: Path, model: PreTrainedModel) -> bool:
    """Copies a model folder's weights into `model`, unless shapes or positions differ. Says if it did."""
    config = read_config(str(folder))
    if config.architectures != [type(model).__name__] or with_positions_of(model.config, config):
        return False
    saved, own = type(model).from_pretrained(folder, use_kernels=False), model.state_dict()
    if {key: each.shape for key, each in saved.state_dict().items()} != {
        key: each.shape for key, each in own.items()
    }:
        return False
    model.load_state_dict(saved.state_dict())
    model.config.id2label, model.config.label2id = saved.config.id2label, saved.config.label2id
    return True


def _outermost_modules(model: PreTrainedModel, names: Collection[str]) -> list[str]:
    """Names the modules that hold these stored tensors, which the model lacks."""
    modules = {name for part in (model, model.base_model) for name, _ in part.named_modules()}

    def outermost(name: str) -> str:
        paths = accumulate(name.split("."), lambda path, part: f"{path}.{part}")
        return next((path for path in paths if path not in modules), name)

    # Keys that do not end in "weight" are mask and position buffers, which older versions stored.
    return sorted({outermost(name) for name in names if name.endswith("weight")})


def stored_dtype(spec: ModelSpec) -> str:
    return str(spec.config.dtype or torch.float32).removeprefix("torch.")


def stored_itemsize(config: PreTrainedConfig) -> int:
    """The bytes of each weight in the model's files, and so in a LoRA run's base and in an export."""
    return config.dtype.itemsize if isinstance(config.dtype, torch.dtype) else 4


def stored_parameters(spec: ModelSpec) -> int:
    """About how many weights a local model has, from the size of its files."""
    sizes = (path.stat().st_size for path in Path(spec.name).glob("model*.safetensors"))
    return sum(sizes) // stored_itemsize(spec.config)


def set_dropout(config: PreTrainedConfig, rate: float) -> None:
    for name in dropout_rates(config):
        if rate == 0 or "layerdrop" not in name:
            setattr(config, name, rate)


def dropout_rates(config: PreTrainedConfig) -> dict[str, float]:
    return {
        name: value
        for name, value in config.to_dict().items()
        if _DROPOUT_SETTING.search(name) and isinstance(value, int | float) and not isinstance(value, bool)
    }
