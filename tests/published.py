"""Compares an export with its base model, by their files and through plain `transformers`."""

import json
import re

import torch
import transformers

from tests.kit import stored_tensors

# Towers, their projectors, and Qwen's head for a further token.
_UNTRAINED = re.compile(r"vis(ion|ual)|audio|multi_modal_projector|^mtp\.")


def assert_is_its_base_with_new_values(export, base):
    [kind] = json.loads((base / "config.json").read_text())["architectures"]
    assert json.loads((export / "config.json").read_text())["architectures"] == [kind]
    _, info = getattr(transformers, kind).from_pretrained(export, output_loading_info=True)
    assert not info["missing_keys"]

    before, after = stored_tensors(base), stored_tensors(export)
    if any(name.endswith("_blocks") for name in before):
        options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "dtype": torch.bfloat16}
        before = getattr(transformers, kind).from_pretrained(base, **options).state_dict()
    forms = [
        {name: (each.shape, each.dtype) for name, each in tensors.items()} for tensors in (before, after)
    ]
    assert forms[1] == forms[0]
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert not [name for name in changed if _UNTRAINED.search(name)]
    assert any(".layers.0." in name for name in changed)
    experts = {name for name in before if ".experts." in name and not _UNTRAINED.search(name)}
    assert changed & experts or not experts
