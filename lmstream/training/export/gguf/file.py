"""Writes a GGUF file, a tensor at a time: from a model folder, or from what llama.cpp's converter made."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from torch import Tensor

from lmstream.base.errors import InputError
from lmstream.base.progress import ProgressCallback
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.weights import map_weights
from lmstream.training.export.gguf.prompts import PromptFormat
from lmstream.training.export.gguf.vocabulary import GgufVocabulary

Kind = gguf.GGMLQuantizationType
_OTHER_WAY = "export with --format hf, and run it in transformers or vLLM"
_DTYPES = {
    "f16": (Kind.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Kind.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
# The families that have been compared with llama.cpp, by their `model_type`. Its converter does others.
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}
# llama.cpp has these built in for each architecture.
_ASSUMED = {
    "hidden_act": "silu",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "use_sliding_window": False,
}
_PLAIN_YARN = {"rope_type", "rope_theta", "factor", "original_max_position_embeddings"}


def check_convertible(spec: ModelSpec) -> None:
    """Raises InputError for a model that llama.cpp would compute otherwise, or that cannot be checked."""
    config = spec.config
    assumed = _ASSUMED if config.model_type in _ARCHITECTURES else {}
    unusual = [
        f"{key}={getattr(config, key)}"
        for key, value in assumed.items()
        if getattr(config, key, value) != value
    ]
    if not hasattr(spec.tokenizer.pretrained, "backend_tokenizer"):
        unusual.append("no tokenizer.json")
    if unusual:
        raise InputError(f"lmstream cannot write GGUF for a model with {', '.join(unusual)}", _OTHER_WAY)


def needs_converter(config: transformers.PreTrainedConfig, vocabulary: GgufVocabulary) -> str | None:
    """Names what `write_gguf` cannot describe in this model, if there is anything."""
    if config.model_type not in _ARCHITECTURES:
        return f"the family {config.model_type}"
    rope = _rope(config).get("rope_type", "default")
    is_plain_yarn = rope == "yarn" and _rope(config).keys() == _PLAIN_YARN
    if not (rope == "default" or is_plain_yarn or (rope in ("llama3", "linear") and _is_llama(config))):
        return f"rope_type={rope}"
    return None if vocabulary.kind else "this model's tokenizer"


def copy_converted(
    source: Path, vocabulary: GgufVocabulary, prompts: PromptFormat, path: Path, on_progress: ProgressCallback
) -> None:
    """Copies the converter's file, with the run's own added tokens, split into words and prompt format."""
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    vocabulary.restore_added_tokens(values[gguf.Keys.Tokenizer.LIST], values[gguf.Keys.Tokenizer.TOKEN_TYPE])
    if split := values.get(gguf.Keys.Tokenizer.PRE):
        values[gguf.Keys.Tokenizer.PRE] = vocabulary.pre_tokenizer(split)
    writer = gguf.GGUFWriter(path, values.pop(gguf.Keys.General.ARCHITECTURE))
    writer.data_alignment = int(reader.alignment)
    for key, value in values.items():
        if not prompts.sets_key(key):
            writer.add_key_value(key, value, *reader.fields[key].types)
    prompts.add_to(writer)
    for each in reader.tensors:
        writer.add_tensor_info(
            each.name, each.data.shape, each.data.dtype, each.data.nbytes, each.tensor_type
        )
    with closing(writer):
        _write_header(writer)
        for number, each in enumerate(reader.tensors):
            on_progress("writing GGUF", number / len(reader.tensors))
            writer.write_tensor_data(each.data)


def write_gguf(
    source: Path,
    vocabulary: GgufVocabulary,
    prompts: PromptFormat,
    name: str,
    dtype: str,
    path: Path,
    on_progress: ProgressCallback,
) -> None:
    model, _ = map_weights(str(source), transformers.AutoModelForCausalLM)
    (kind, file_type), architecture = _DTYPES[dtype], _ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, model.config)
    vocabulary.add_to(writer, len(model.get_input_embeddings().weight))
    prompts.add_to(writer)
    tensors = list(_tensors(model, architecture))
    for key, shape, _ in tensors:
        own = _kind_of(key, shape, kind)
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, own)))
        writer.add_tensor_info(key, shape, np.dtype(np.float32), size, raw_dtype=own)
    with closing(writer):
        _write_header(writer)
        for number, (key, shape, values) in enumerate(tensors):
            on_progress("writing GGUF", number / len(tensors))
            own, array = _kind_of(key, shape, kind), values().detach().float().contiguous().numpy()
            writer.write_tensor_data(gguf.quantize(array, own))


def _write_header(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _kind_of(name: str, shape: Sequence[int], wanted: Kind) -> Kind:
    if len(shape) == 1 or name.startswith("position_embd"):  # llama.cpp adds these to activations in f32
        return Kind.F32
    return Kind.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _add_sizes(writer: gguf.GGUFWriter, config: Any) -> None:
    # llama.cpp has no sliding window for Mistral, so it agrees only up to the window's length.
    writer.add_context_length(
        min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 2**31)
    )
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(_rope(config)["rope_theta"])
    if _rope(config)["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(_rope(config)["factor"])
        writer.add_rope_scaling_orig_ctx_len(_rope(config)["original_max_position_embeddings"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_size(config))


def _tensors(
    model: PreTrainedModel, architecture: Any
) -> Iterator[tuple[str, tuple[int, ...], Callable[[], Tensor]]]:
    """Yields each tensor's name and shape in GGUF, and a function that makes its values."""
    config = model.config
    names, size = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), _head_size(config)
    for name, weight in model.named_parameters():
        if not (key := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise InputError(f"GGUF has no place for the weight {name}", _OTHER_WAY)
        module = model.get_submodule(name.rpartition(".")[0])
        weight = weight.t() if isinstance(module, transformers.Conv1D) else weight
        is_rotated = _is_llama(config) and key.split(".")[-2] in ("attn_q", "attn_k")
        yield key, tuple(weight.shape), partial(_interleaved, weight, size) if is_rotated else weight.detach
    if _rope(config).get("rope_type") in ("llama3", "linear"):
        plain = _rope(config)["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        yield "rope_freqs.weight", (size // 2,), lambda: plain / model.base_model.rotary_emb.inv_freq


def _interleaved(weight: Tensor, head_size: int) -> Tensor:
    """transformers rotates row i of a head with row i + half. llama.cpp's Llama rotates neighbouring rows."""
    return weight.reshape(-1, 2, head_size // 2, *weight.shape[1:]).transpose(1, 2).reshape(weight.shape)


def _is_llama(config: Any) -> bool:
    return _ARCHITECTURES[config.model_type] == gguf.MODEL_ARCH.LLAMA


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}
