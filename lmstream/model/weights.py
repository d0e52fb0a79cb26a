"""Loading a model's weights, and writing a folder that `transformers` loads."""

import copy
import re
from collections.abc import Collection, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from lmstream import phrases
from lmstream.corpus.lfs import refuse_pointers
from lmstream.errors import InputError
from lmstream.model.load_errors import WORKING_FAMILY, loading
from lmstream.model.lora import merged
from lmstream.model.spec import ModelSpec
from lmstream.model.transfer import with_vocabulary
from lmstream.model.types import PreTrainedModel
from lmstream.model.vocabulary import GENERATION, with_settings
from lmstream.tokenizer import hub
from lmstream.tokenizer.files import write_files

_DROPOUT_SETTING = re.compile(r"dropout|pdrop|layerdrop")
_PART_SIZE = "2GB"
_WHOLE_MODEL = "set model.name to a whole model of a kind that the task trains"


def load_model(spec: ModelSpec, auto_class: Any, config: Any, new_head: bool) -> Any:
    """In fp32 whatever the stored dtype: half-precision weights do not survive AdamW.

    With `new_head`, weights outside the body may be missing; `model.new_weights` names those made afresh.
    `model.unused_weights` names the stored parts that this class of model has no place for, and
    `model.missed_by_peft` the adapters that peft alone would not have loaded.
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
        model, new_weights, unused = _load_stored(spec.name, auto_class, stored, new_head)
        model, missed = merged(model, spec.adapter) if spec.adapter else (model, [])
        model = with_vocabulary(model, config, source_vocab, spec.tokenizer) if source_vocab else model
    embeddings = _count_embeddings(model, spec.name)
    if spec.tokenizer.size > embeddings:
        raise InputError(
            f"the tokenizer of {spec.name} has {spec.tokenizer.size:,} ids,"
            f" but the model has only {embeddings:,} embeddings",
            "put the tokenizer that it was trained with beside it, and name this one as model.tokenizer",
        )
    for parameter in model.parameters():
        # Off the mapped file: rotation deletes it, and its alignment would change the last bits of sums.
        parameter.data = parameter.data.clone()
    if model.config.model_type in ("funnel", "youtu"):
        _freeze_padding_row(model.get_input_embeddings())
    # The model's own generation settings are copied as a file; transformers refuses to save some of them.
    model.generation_config, model.new_weights = transformers.GenerationConfig(), new_weights
    model.auto_class, model.unused_weights, model.missed_by_peft = auto_class, unused, missed
    return model


def _freeze_padding_row(embeddings: Any) -> None:
    """In these families transformers zeroes it at every load, so no export could keep what it learned."""
    if (row := embeddings.padding_idx) is not None:
        rows = torch.tensor([row])
        embeddings.weight.register_hook(lambda grad: grad.index_fill(0, rows.to(grad.device), 0))


def _count_embeddings(model: PreTrainedModel, name: str) -> int:
    try:
        return len(model.get_input_embeddings().weight)
    except (AttributeError, NotImplementedError):
        raise InputError(
            f"{name} is a {type(model).__name__}, which has no one table of token embeddings", WORKING_FAMILY
        ) from None


def _load_stored(name: str, auto_class: Any, config: Any, new_head: bool) -> tuple[Any, list[str], list[str]]:
    with loading(f"the weights of {name}", _WHOLE_MODEL):
        hub.download_weights(name)
        refuse_pointers(files := hub.weight_files(name))
        model, report = auto_class.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
            use_kernels=False,  # or on a GPU, `train()` and `eval()` fetch kernel code from the Hub
        )
    new = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    # By what it holds, as T5's body has no one name.
    deep = (
        path
        for path, each in model.named_modules()
        if isinstance(each, torch.nn.ModuleList | torch.nn.Embedding)
    )
    body = tuple({f"{path.split('.')[0]}." for path in [model.base_model_prefix, *deep]})
    if missing := [key for key in new if not new_head or (key.startswith(body) and ".pooler." not in key)]:
        if (
            report["mismatched_keys"]
            and not model.get_output_embeddings()
            and not missing[0].startswith(body)
        ):
            raise InputError(
                f"the head of {name} has another number of labels than data.labels", "leave data.labels out"
            )
        raise InputError(
            f"{name} lacks weights that a {type(model).__name__} needs",
            ", ".join(phrases.first_few(missing)),
            _WHOLE_MODEL,
        )
    return model, new, _unused_parts(model, files, report["unexpected_keys"])


def _unused_parts(model: PreTrainedModel, files: Sequence[Path], unexpected: Collection[str]) -> list[str]:
    """Such as a vision tower, or the head of another task. transformers keeps quiet about some."""
    names, quiet = set(unexpected), getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    for path in files if quiet else ():
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as stored:
                names |= {key for key in stored.keys() if any(re.search(each, key) for each in quiet)}  # noqa: SIM118
    modules = {name for part in (model, model.base_model) for name, _ in part.named_modules()}

    def outermost(name: str) -> str:
        paths = accumulate(name.split("."), lambda path, part: f"{path}.{part}")
        return next((path for path in paths if path not in modules), name)

    # Other names are of masks and positions, which older versions stored.
    return sorted({outermost(name) for name in names - model.state_dict().keys() if name.endswith("weight")})


def stored_dtype(spec: ModelSpec) -> str:
    return str(spec.config.dtype or torch.float32).removeprefix("torch.")


def config_to_save(model: PreTrainedModel, spec: ModelSpec, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(model.config)
    # `model.dropout` belongs to the run, which sets it again when it resumes.
    config.get_text_config().update(dropout_rates(spec.config.get_text_config()))
    if type(config) not in model.auto_class._model_mapping:
        # The text part of a larger model, such as Mllama's, which loads only by the whole one's config.
        text, config = config, copy.deepcopy(spec.config)
        config.text_config = text
    config.dtype, config.architectures = dtype, [type(model).__name__]
    return config


def write_model(model: PreTrainedModel, spec: ModelSpec, folder: Path) -> None:
    model.save_pretrained(folder, max_shard_size=_PART_SIZE)
    if type(config := config_to_save(model, spec, model.dtype)) is not type(model.config):
        config.save_pretrained(folder)
    (folder / GENERATION).unlink(missing_ok=True)
    write_files(spec.side_files, folder)


def set_dropout(config: Any, rate: float) -> None:
    for name in dropout_rates(config):
        if rate == 0 or "layerdrop" not in name:
            setattr(config, name, rate)


def dropout_rates(config: Any) -> dict[str, float]:
    return {
        name: value
        for name, value in config.to_dict().items()
        if _DROPOUT_SETTING.search(name) and isinstance(value, int | float) and not isinstance(value, bool)
    }
