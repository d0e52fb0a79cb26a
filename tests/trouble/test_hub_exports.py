"""Exports whose base model is on the Hub, and uploads."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from tests.kit import STEADY

LORA = [*STEADY, "model.name=owner/base", "lora.rank=4", "train.steps=3", "train.lr=3e-2", "eval.blocks=2"]


@pytest.fixture
def base(hub, model):
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    return files, hub.commit("owner/base", files | {"README.md": b"---\nlicense: mit\n---\n"})


def test_an_adapter_loads_with_peft_after_its_run_is_gone_and_its_base_has_moved_on(bench, hub, base, bert):
    run = bench.train(*LORA, "model.add_tokens=[<one>,<two>,<three>]")
    hub.commit("owner/base", base[0] | {"model.safetensors": (bert / "model.safetensors").read_bytes()})
    assert bench.cli("export", run, "--to", "adapter", "--format", "adapter").code == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained(shutil.move(run / "model", "merged"))
    shutil.rmtree(run)
    shutil.rmtree(bench.folder / "hub")

    ids = transformers.AutoTokenizer.from_pretrained("adapter")("ab <two> cd<one>", return_tensors="pt")
    assert {400, 401} <= set(ids["input_ids"][0].tolist())
    for auto_class in (peft.AutoPeftModel, peft.AutoPeftModelForCausalLM):
        loaded = auto_class.from_pretrained("adapter")
        torch.testing.assert_close(loaded(**ids).logits, merged(**ids).logits, atol=1e-4, rtol=0)
    settings = json.loads((bench.folder / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("owner/base", base[1])
    assert ModelCard.load(bench.folder / "adapter/README.md").data.base_model == "owner/base"


def test_an_upload_is_private_unless_asked_and_replaces_stale_weights(bench, hub, base):
    run = bench.train(*LORA)
    assert bench.cli("export", run, "--to", "hf://me/tuned").code == 0
    uploaded = hub.repos["me/tuned"]["main"][1]
    assert hub.private == {"me/tuned"}
    assert uploaded["model.safetensors"] == (run / "model/model.safetensors").read_bytes()
    assert {"README.md", "loss.png", "tokenizer.json"} <= uploaded.keys()
    assert not list(run.glob(".export*"))

    hub.commit(
        "me/open", {"model.safetensors.index.json": b"{}", "adapter_config.json": b"{}", "notes.txt": b"mine"}
    )
    bench.cli("export", run, "--to", "hf://me/open").refused("is public", "--public")
    assert bench.cli("export", run, "--to", "hf://me/open", "--public").code == 0
    assert hub.repos["me/open"]["main"][1].keys() == uploaded.keys() | {"notes.txt"}

    bench.cli("export", run, "--to", "hf://tuned").refused("hf://user/name")
    hub.fault = lambda path: 401 if "create" in path else None
    bench.cli("export", run, "--to", "hf://other/name").refused("hf auth login")


def test_an_upload_replaces_its_own_card_but_not_the_users(bench, hub):
    def upload(steps):
        run = bench.train(*STEADY, f"train.steps={steps}", "eval.every=off", "sample.every=off")
        outcome = bench.cli("export", run, "--to", "hf://me/tuned")
        assert outcome.code == 0, outcome.err
        return hub.repos["me/tuned"]["main"][1]

    upload(1)
    files = upload(2)
    assert b"2 steps" in files["README.md"]
    mine = {"README.md": files["README.md"] + b"My notes.", "model.int8.safetensors": b"mine"}
    hub.commit("me/tuned", files | mine)
    files = upload(3)
    assert {name: files.get(name) for name in mine} == mine
    assert b"3 steps" in files["README.lmstream.md"]
