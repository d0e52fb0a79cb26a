import json

import huggingface_hub
import transformers
from tokenizers import normalizers, pre_tokenizers

from lmstream.data.tokenizer.files import write_files
from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.engine.model.spec import load_model_spec
from tools import tiny


def test_a_class_that_the_hub_name_selects_survives_saving(tmp_path, monkeypatch):
    name, commit = "deepseek-ai/deepseek-coder-tiny", "0" * 40
    cached = tmp_path / f"models--{name.replace('/', '--')}"
    base = tiny.write_model(cached / "snapshots" / commit, "llama")
    write_files({"refs/main": commit.encode()}, cached)
    (base / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Qwen2Tokenizer"}))
    (base / "config.json").write_text(json.dumps({"model_type": "qwen3", "eos_token_id": 0}))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    text = "e\u0301 " + tiny.prose(100)
    expected = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    assert transformers.AutoTokenizer.from_pretrained(base).encode(text) != expected
    saved = tmp_path / "saved"
    write_files(
        load_model_spec(name).side_files | {"config.json": (base / "config.json").read_bytes()}, saved
    )
    assert transformers.AutoTokenizer.from_pretrained(saved).encode(text) == expected


def test_the_fingerprint_and_the_cache_key_notice_any_step_of_the_pipeline():
    def tokenizer(normalizer=None, *splits, trim_offsets=True):
        pretrained = tiny.byte_level_tokenizer()
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, trim_offsets=trim_offsets)
        pretrained.backend_tokenizer.normalizer = normalizer
        pretrained.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        return Tokenizer(pretrained, 0)

    split = pre_tokenizers.Split("\u093e", "isolated")
    differing = [tokenizer(), tokenizer(normalizers.NFC()), tokenizer(None, split)]
    assert len({each.fingerprint.ids for each in differing}) == 1, "the fixed texts do not tell them apart"
    assert len({each.fingerprint for each in differing}) == len({each.cache_key for each in differing}) == 3
    plain = Tokenizer(tiny.byte_level_tokenizer(), 0)
    assert tokenizer(normalizers.Sequence([]), trim_offsets=False).fingerprint == plain.fingerprint
