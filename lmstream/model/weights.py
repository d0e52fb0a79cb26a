"""Loads a model's weights, and saves a folder that `transformers` can load."""

import copy
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from transformers import GenerationConfig, PreTrainedConfig

from lmstream import phrases
from lmstream.corpus.lfs import check_no_lfs_pointers
from lmstream.errors import InputError
from lmstream.model.load_errors import WORKING_FAMILY, loading
from lmstream.model.lora import attach_adapters
from lmstream.model.spec import ModelSpec
from lmstream.model.transfer import add_token_rows, with_vocabulary
from lmstream.model.types import PreTrainedModel
from lmstream.model.vocabulary import GENERATION, with_settings
from lmstream.tokenizer import hub
from lmstream.tokenizer.files import write_files

_DROPOUT_SETTING = re.compile(r"dropout|pdrop|layerdrop")
_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}  # by their names in safetensors
_MAX_FILE_SIZE = "2GB"
_WHOLE_MODEL = "set model.name to a whole model of a kind that the task trains"
# transformers zeroes these families' padding embedding at every load, so training must not change it.
_ZEROED_PADDING_ROW = ("funnel", "youtu")


def open_model(
    spec: ModelSpec, auto_class: Any, config: PreTrainedConfig, new_head: bool, merge: bool = True
) -> PreTrainedModel:
    """Builds the model with its weights memory-mapped, in their stored dtype. `Placement` then copies them.

    With `new_head`, weights outside the body may be missing. Without `merge`, the spec's adapters stay
    separate, and `model.merge_adapters` merges them. The model also gets three lists of names:
    `new_weights` were newly initialized, `unused_weights` are stored but have no place in this class of
    model, and `missed_by_peft` are adapters that peft alone would not have loaded.
    """
    new_weights: list[str] = []
    unused: list[str] = []
    missed: list[str] = []
    if spec.from_scratch:
        with loading(f"the architecture of {spec.name}", _WHOLE_MODEL):
            model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False).eval()
    else:
        source_vocab = spec.source_vocab
        stored = with_settings(config, source_vocab.settings) if source_vocab else config
        model, new_weights, unused = _load_pretrained(spec.name, auto_class, stored, new_head)
        missed = attach_adapters(model, spec.adapter) if spec.adapter else []
        if spec.adapter and merge:
            model.merge_adapters(torch.float32)
        if source_vocab:
            model = with_vocabulary(model, config, source_vocab, spec.tokenizer)
            _restore_fp32_buffers(model, auto_class)
    if spec.added_tokens and _count_embeddings(model, spec.name) >= min(spec.added_tokens):
        add_token_rows(model, spec.added_tokens)
    embeddings = _count_embeddings(model, spec.name)
    if spec.tokenizer.size > embeddings:
        raise InputError(
            f"the tokenizer of {spec.name} has {spec.tokenizer.size:,} ids,"
            f" but the model has only {embeddings:,} embeddings",
            "put the tokenizer that it was trained with beside it, and name this one as model.tokenizer",
        )
    # The model's own generation settings are copied as a file; transformers refuses to save some of them.
    model.generation_config, model.new_weights = GenerationConfig(), new_weights
    model.auto_class, model.unused_weights, model.missed_by_peft = auto_class, unused, missed
    return model


def freeze_padding_row(model: PreTrainedModel) -> None:
    """Call it once the model is on its device."""
    embeddings = model.get_input_embeddings()
    is_trained = model.config.model_type in _ZEROED_PADDING_ROW and embeddings.weight.requires_grad
    if is_trained and (row := embeddings.padding_idx) is not None:
        rows = torch.tensor([row])
        embeddings.weight.register_hook(lambda grad: grad.index_fill(0, rows.to(grad.device), 0))


def _restore_fp32_buffers(model: PreTrainedModel, auto_class: Any) -> None:
    """Building a model in half precision also rounds the tables that it computes, such as Gemma's scale."""
    if all(each.dtype not in _HALF_DTYPES.values() for each in model.parameters()):
        return
    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        exact = auto_class.from_config(model.config, dtype=torch.float32, trust_remote_code=False)
    computed, stored = dict(exact.named_buffers()), exact.state_dict().keys()
    for name, buffer in model.named_buffers():
        if buffer.dtype in _HALF_DTYPES.values():
            buffer.data = (buffer if name in stored else computed.get(name, buffer)).float()


def _stored_sizes(files: Sequence[Path]) -> Counter[str]:
    """Counts the floating-point elements in safetensors files, by their dtype."""
    sizes = Counter[str]()
    for path in (each for each in files if each.suffix == ".safetensors"):
        with safe_open(path, "pt") as stored:
            for key in (each for each in stored.keys() if not each.endswith("inv_freq")):  # noqa: SIM118
                if (tensor := stored.get_slice(key)).get_dtype() in ("F64", "F32", *_HALF_DTYPES):
                    sizes[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return sizes


def _count_embeddings(model: PreTrainedModel, name: str) -> int:
    try:
        return len(model.get_input_embeddings().weight)
    except (AttributeError, NotImplementedError):
        raise InputError(
            f"{name} is a {type(model).__name__}, which has no one table of token embeddings", WORKING_FAMILY
        ) from None


def check_not_quantized(name: str, config: PreTrainedConfig) -> None:
    if quantization := getattr(config, "quantization_config", None):
        raise InputError(
            f"{name} is already quantized, with {dict(quantization).get('quant_method', 'bitsandbytes')}",
            "set model.name to the model that it was made from; lora.base=nf4 holds that in 4 bits",
        )


def _load_pretrained(
    name: str, auto_class: Any, config: PreTrainedConfig, new_head: bool
) -> tuple[PreTrainedModel, list[str], list[str]]:
    check_not_quantized(name, config)
    with loading(f"the weights of {name}", _WHOLE_MODEL):
        hub.download_weights(name)
        check_no_lfs_pointers(files := hub.weight_files(name))
        model, report = map_weights(name, auto_class, config=config, ignore_mismatched_sizes=True)
    new = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    # The body is recognized by its layers and embeddings, since T5's has no single prefix.
    body_types = (torch.nn.ModuleList, torch.nn.Embedding)
    paths = [path for path, each in model.named_modules() if isinstance(each, body_types)]
    body = tuple({f"{path.split('.')[0]}." for path in [model.base_model_prefix, *paths]})
    if missing := [key for key in new if not new_head or (key.startswith(body) and ".pooler." not in key)]:
        in_head = not missing[0].startswith(body)
        if report["mismatched_keys"] and not model.get_output_embeddings() and in_head:
            raise InputError(
                f"the head of {name} has another number of labels than data.labels", "leave data.labels out"
            )
        raise InputError(
            f"{name} lacks weights that a {type(model).__name__} needs",
            phrases.listing(missing),
            _WHOLE_MODEL,
        )
    return model, new, _unused_parts(model, files, report["unexpected_keys"])


def map_weights(name: str, auto_class: Any, **options: Any) -> tuple[PreTrainedModel, dict[str, Any]]:
    """`from_pretrained` in the stored dtype, so that it only maps the files. Also returns its report."""
    sizes = _stored_sizes(hub.weight_files(name))
    # With `use_kernels`, `train()` and `eval()` would fetch kernel code from the Hub on a GPU.
    options |= {"output_loading_info": True, "trust_remote_code": False, "use_kernels": False}
    if (main := max(sizes, key=sizes.__getitem__, default="")) in _HALF_DTYPES:
        model, report = auto_class.from_pretrained(name, dtype=_HALF_DTYPES[main], **options)
        kept = sum(each.numel() for each in model.state_dict().values() if each.dtype == torch.float32)
        if sizes.total() - sizes[main] <= kept:  # otherwise a tensor of another dtype has been rounded
            _restore_fp32_buffers(model, auto_class)
            return model, report
    model, report = auto_class.from_pretrained(name, dtype=torch.float32, **options)
    return model, report


@torch.no_grad()
def copy_saved_weights(folder: Path, model: PreTrainedModel) -> bool:
    """Copies a model folder's weights into `model`, unless any differ in shape. Returns whether it did."""
    [name] = PreTrainedConfig.get_config_dict(folder)[0]["architectures"]
    if name != type(model).__name__:
        return False
    saved, own = type(model).from_pretrained(folder, use_kernels=False), model.state_dict()
    if {key: each.shape for key, each in saved.state_dict().items()} != {
        key: each.shape for key, each in own.items()
    }:
        return False
    model.load_state_dict(saved.state_dict())
    model.config.id2label, model.config.label2id = saved.config.id2label, saved.config.label2id
    return True


def _unused_parts(model: PreTrainedModel, files: Sequence[Path], unexpected: Collection[str]) -> list[str]:
    """Names the stored modules that the model lacks, such as a vision tower. transformers hides some."""
    names, ignored = set(unexpected), getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    for path in files if ignored else ():
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as stored:
                names |= {key for key in stored.keys() if any(re.search(each, key) for each in ignored)}  # noqa: SIM118
    modules = {name for part in (model, model.base_model) for name, _ in part.named_modules()}

    def outermost(name: str) -> str:
        paths = accumulate(name.split("."), lambda path, part: f"{path}.{part}")
        return next((path for path in paths if path not in modules), name)

    # Keys that do not end in "weight" are mask and position buffers, which older versions stored.
    return sorted({outermost(name) for name in names - model.state_dict().keys() if name.endswith("weight")})


def stored_dtype(spec: ModelSpec) -> str:
    return str(spec.config.dtype or torch.float32).removeprefix("torch.")


def stored_itemsize(config: PreTrainedConfig) -> int:
    """The bytes of each weight in the model's files, and so in a LoRA run's base and in an export."""
    return config.dtype.itemsize if isinstance(config.dtype, torch.dtype) else 4


def config_to_save(model: PreTrainedModel, spec: ModelSpec, dtype: torch.dtype) -> PreTrainedConfig:
    config = copy.deepcopy(model.config)
    # Save the base model's dropout rates. The run applies its `model.dropout` again when it resumes.
    config.get_text_config().update(dropout_rates(spec.config.get_text_config()))
    if type(config) not in model.auto_class._model_mapping:
        # This is the text part of a larger model, such as Mllama, and loads only with the full config.
        text, config = config, copy.deepcopy(spec.config)
        config.text_config = text
    config.dtype, config.architectures = dtype, [type(model).__name__]
    return config


def write_model(model: PreTrainedModel, spec: ModelSpec, folder: Path) -> None:
    model.save_pretrained(folder, max_shard_size=_MAX_FILE_SIZE)
    if type(config := config_to_save(model, spec, model.dtype)) is not type(model.config):
        config.save_pretrained(folder)
    (folder / GENERATION).unlink(missing_ok=True)
    write_files(spec.side_files, folder)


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
