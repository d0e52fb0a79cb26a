"""A start leaves out what it does not need, and overlaps the rest, with the same results and checks."""

import hashlib
import json
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from lmstream.base.imports import import_bitsandbytes, import_peft
from lmstream.run import checkpoint_store
from lmstream.run.checkpoint_store import checksum, find_damage

QUICK = ["eval.every=off", "sample.every=off", "train.steps=1"]

_COUNT_READS = """
import json, sys
from lmstream.base.imports import import_transformers

reads = []
sys.addaudithook(lambda event, given: event == "open" and reads.append(str(given[0])))
import_transformers()
import transformers
from transformers.utils import import_utils

models = transformers.models
times_read = sum(path.endswith("/modeling_bloom.py") for path in reads)
scan = import_utils.create_import_structure_from_path
scan.cache_clear()
plain = import_utils.define_import_structure(models.__file__)
names = {name for modules in plain.values() for exported in modules.values() for name in exported}
print(json.dumps([times_read, len(names), sorted(names - set(dir(models))), scan.__module__]))
"""


def test_transformers_lists_its_models_once_and_has_them_all():
    printed = subprocess.run([sys.executable, "-c", _COUNT_READS], capture_output=True, check=True).stdout
    times_read, names, lacking, owner = json.loads(printed)
    assert (times_read, lacking, owner) == (1, [], "transformers.utils.import_utils")
    assert names > 1000


def test_a_function_of_bitsandbytes_is_compiled_only_once_it_is_called(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text(
        "import torch\nplain = torch.compile(abs)\nwith_options = torch.compile(dynamic=False)(round)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    compiled = []

    def compile_now(function, **options):
        compiled.append((function, options))
        return function

    monkeypatch.setattr(torch, "compile", compile_now)
    with patch.dict(sys.modules):
        sys.modules.pop("bitsandbytes", None)
        library = import_bitsandbytes("this test")
    assert (compiled, torch.compile) == ([], compile_now)
    assert [library.plain(-1), library.plain(-2), library.with_options(0.26, ndigits=1)] == [1, 2, 0.3]
    assert compiled == [(abs, {}), (round, {"dynamic": False})]


def test_lora_does_not_import_bitsandbytes(bench, monkeypatch):
    bench.write("broken/bitsandbytes.py", f"open({str(bench.folder / 'imported')!r}, 'w')")
    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    monkeypatch.syspath_prepend(bench.folder / "broken")
    run = bench.train(*QUICK, "lora.rank=2")
    assert find_damage(run / "base") is None
    assert not (bench.folder / "imported").exists()


def test_no_other_kind_of_adapter_imports_bitsandbytes(bench, monkeypatch):
    bench.write("broken/bitsandbytes.py", "raise RuntimeError('built for another torch')")
    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    monkeypatch.syspath_prepend(bench.folder / "broken")
    peft = import_peft()
    for config in (peft.IA3Config(feedforward_modules=[]), peft.OFTConfig()):
        config.target_modules = {"0"}
        model = peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(64, 64)))
        assert type(model[0]).__module__.startswith("peft.")


def test_peft_still_adapts_the_4_bit_layers_of_a_users_own_program():
    peft, bitsandbytes = import_peft(), import_bitsandbytes("this test")
    model = torch.nn.Sequential(bitsandbytes.nn.Linear4bit(64, 64))
    model.is_loaded_in_4bit = True
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), model)
    assert type(model[0]).__name__ == "Linear4bit"
    assert type(model[0]).__module__.startswith("peft.")


def test_a_base_that_fails_to_reach_the_disk_fails_the_start(bench, monkeypatch):
    def fail(folder):
        raise OSError(28, "No space left on device", str(folder))

    monkeypatch.setattr(checkpoint_store, "write_manifest", fail)
    outcome = bench.cli("train", *bench.settings(*QUICK, "lora.rank=2"))
    assert (outcome.code, "No space left" in outcome.err) == (1, True)
    assert not [each.name for each in bench.run.iterdir() if "base" in each.name or "journal" in each.name]


@pytest.mark.parametrize("size", [0, 1, 64, 65, 1000])
def test_a_checksum_covers_every_chunk(tmp_path, monkeypatch, size):
    monkeypatch.setattr(checkpoint_store, "_CHUNK_BYTES", 64)
    (tmp_path / "file").write_bytes(content := bytes(each % 251 for each in range(size)))
    assert checksum(tmp_path / "file") == f"sha256:{hashlib.sha256(content).hexdigest()}"
