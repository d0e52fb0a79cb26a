"""Tiny models of today's families in the form that their makers publish.

That is the class in `architectures` with its towers, the tensor names and dtypes of the files on the Hub, and
tensors that `transformers` does not load. The weights are random.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from tools import tiny, tiny_tasks
from tools.tiny_families import tiny_config

Tensors = dict[str, Tensor]

PUBLISHED = {
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "gpt_oss": "GptOssForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "llama4": "Llama4ForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
}

_GROUPED = {"num_key_value_heads": 1}
_QWEN_TOWER = {"num_position_embeddings": 16, "patch_size": 2}
_PICTURE = {"image_size": 8, "patch_size": 2}
# What tiny_config cannot know, by the part of the config. "" is the top.
_SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "qwen3_5": {"text_config": _GROUPED, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {"text_config": _GROUPED, "vision_config": _QWEN_TOWER},
    "qwen3_vl": {"text_config": _GROUPED, "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    "gemma3": {
        "": {"mm_tokens_per_image": 4},
        "text_config": _GROUPED,
        "vision_config": _PICTURE | {"vision_use_head": False},
    },
    "gemma4": {
        "text_config": _GROUPED
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "global_head_dim": 32,
            "final_logit_softcapping": 30.0,
        },
        "vision_config": {"position_embedding_size": 16, "patch_size": 2},
        "audio_config": {"output_proj_dims": 32, "subsampling_conv_channels": [8, 4]},
    },
    "mistral3": {
        "": {"tie_word_embeddings": False},
        "text_config": _GROUPED | {"sliding_window": None},
        "vision_config": _PICTURE,
    },
    "gpt_oss": {"": _GROUPED},
    "qwen3_moe": {"": _GROUPED | {"num_local_experts": 4}},
    "llama4": {
        "text_config": _GROUPED | {"attention_chunk_size": 512, "no_rope_layers": [1, 0]},
        "vision_config": _PICTURE
        | {"intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32}
        | {"vision_output_dim": 32},
    },
}
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FP8_BLOCK = 16


def write_published(folder: Path, family: str) -> Path:
    """Its tokenizer has a chat template. gpt-oss is in MXFP4, and the others are in bf16."""
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, PUBLISHED[family])(_config(family))
    for each in model.state_dict(keep_vars=True).values():  # `to` would also cast Llama 4's complex table
        each.data = each.data.bfloat16()
    # Qwen 3.5 stores its experts fused, though transformers would save them one by one.
    model.save_pretrained(folder, save_original_format=not family.startswith("qwen3_5"))
    if family in _AS_PUBLISHED:
        _rewrite(folder, _AS_PUBLISHED[family])
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = tiny_tasks.CHATML
    tokenizer.save_pretrained(folder)
    return folder


def quantize_to_fp8(folder: Path) -> Path:
    """Stores the text layers' matrices as the FP8 releases of Qwen and DeepSeek do, with a scale a block."""
    _rewrite(folder, _to_fp8)
    return folder


def _config(family: str) -> Any:
    small = tiny_config(transformers.CONFIG_MAPPING[family], "causal")
    settings = small.to_dict() | _SETTINGS[family].get("", {})
    for name in _SETTINGS[family].keys() - {""}:
        part = getattr(small, name) or tiny_config(small.sub_configs[name], "causal")
        settings[name] = part.to_dict() | _SETTINGS[family][name]
        settings[name].pop("per_layer_config", None)  # it is derived from the sizes
    return type(small).from_dict(settings)


def _rewrite(folder: Path, change: Callable[[Tensors, dict[str, Any]], Tensors]) -> None:
    """`change` returns the new tensors, and may edit the config."""
    config = json.loads((folder / "config.json").read_bytes())
    tensors = change(load_file(folder / "model.safetensors"), config)
    copies = {name: each.contiguous().clone() for name, each in tensors.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _qwen3_5(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    """It has a head that predicts a further token, a few tensors in fp32, and a dtype only for its text."""
    config["text_config"]["dtype"] = config.pop("dtype")
    last = "model.language_model.layers.1."
    head = {name.replace(last, "mtp.layers.0."): each for name, each in tensors.items() if last in name}
    head["mtp.fc.weight"] = torch.randn(32, 64).bfloat16()
    wide = {
        name: each.float() + torch.rand(each.shape) / 1000
        for name, each in tensors.items()
        if name.endswith(("linear_attn.A_log", "linear_attn.norm.weight"))
    }
    return tensors | head | wide


def _gemma3(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    old = re.compile(r"^vision_tower\.(vision_model\.)?")
    return {old.sub("vision_tower.vision_model.", name): each for name, each in tensors.items()}


def _gemma4(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    """The layers that reuse earlier keys and values still store matrices of their own."""
    found = (
        re.fullmatch(r"(.*language_model\.layers\.)([01])(\.self_attn\.[kv]_.*)", each) for each in tensors
    )
    return {f"{each[1]}{int(each[2]) + 2}{each[3]}": tensors[each[0]] for each in found if each} | tensors


def _to_mxfp4(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    del config["dtype"]
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    for name in [each for each in tensors if each.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        groups = tensors.pop(name).float().mT.unflatten(-1, (-1, 32))
        exponents = (groups.abs().amax(-1, keepdim=True) / _FP4_VALUES.max()).log2().ceil()
        codes = ((groups / exponents.exp2())[..., None] - _FP4_VALUES).abs().argmin(-1)
        tensors[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{name}_scales"] = (exponents[..., 0] + 127).to(torch.uint8)
    return tensors


def _to_fp8(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    blocks = {"weight_block_size": [_FP8_BLOCK] * 2, "activation_scheme": "dynamic"}
    config["quantization_config"] = {"quant_method": "fp8", **blocks}
    matrix = re.compile(r"(?!.*vis).*\.(self_attn|mlp)\..*_proj\.weight")
    for name in [each for each in tensors if matrix.fullmatch(each)]:
        tiles = tensors[name].float().unflatten(1, (-1, _FP8_BLOCK)).unflatten(0, (-1, _FP8_BLOCK))
        scales = tiles.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        tensors[name] = (tiles / scales).to(torch.float8_e4m3fn).reshape(tensors[name].shape)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0]
    return tensors


_AS_PUBLISHED = {
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt_oss": _to_mxfp4,
}
