import json
import math
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from lmstream.base.config.load import load_config
from lmstream.base.run_directory import RunDirectory
from lmstream.cli.legacy.flags import Flags
from lmstream.run.journal import Journal
from tests.kit import checkpoint_steps, column, last_step, records, same_weights, stored_status
from tests.tokenizer import foreign
from tools import tiny

MANUAL = (Path(__file__).parents[2] / "docs/reference/legacy.md").read_text()
TYPICAL = shlex.split(re.search("lmstream legacy (--.*?)```", MANUAL, re.DOTALL)[1].replace("\\\n", ""))


@pytest.fixture
def out(bench):
    bench.write("corpus/a.txt", tiny.prose(150, letters=tiny.CYRILLIC))
    bench.write("corpus/cached/cached_lm_64_a.txt", b"\x80\x04\x95\0\0 the script's pickle")
    bench.write("valid/a.txt", tiny.prose(100, 1, tiny.CYRILLIC))
    bench.write("yt.model", foreign.youtokentome(knows_line_breaks=True).file)
    return bench.folder / "out"


def legacy(bench, *flags):
    usual = "--output_dir=out --train_data_file=corpus --overwrite_output_dir --block_size=32 --no_cuda"
    return bench.cli(
        "legacy", *usual.split(), f"--model_name_or_path={bench.model}", *flags, "sample.tokens=2"
    )


def results(out):
    lines = (out / "eval_results.txt").read_text().splitlines()
    return {name: float(value) for name, value in (line.split(" = ") for line in lines)}


@pytest.mark.long
def test_the_typical_command_line_runs_and_resumes_after_a_kill(bench, out):
    flags = [flag.replace("gpt2-large", str(bench.model)) for flag in TYPICAL]
    process = bench.fork("legacy", *flags, "--num_train_epochs=1e6", "checkpoint.milestones=[10]")
    bench.wait_for(lambda: checkpoint_steps(out) and (out / "eval_results.txt").exists(), process)
    process.kill()
    process.wait()
    assert results(out)["perplexity"] in column(out, "perplexity", "eval")

    again = bench.cli("legacy", *flags)
    assert again.code == 0, again.err
    assert "step 10  epoch" not in again.out
    assert f"step 30  epoch {30 / last_step(out) * 10:.4f}" in again.out
    assert "--model_type has no effect" in again.err
    assert (stored_status(out)["epoch"], stored_status(out)["restarts"]) == (10, 1)
    assert re.search("[а-р]{3}", (out / "sample.txt").read_text())
    assert results(out) == {"perplexity": records(out, "eval")[-1]["perplexity"]}
    bench.cli("legacy", *flags, "--output_dir=whole")
    assert same_weights(out / "model", bench.folder / "whole/model")


def test_the_printed_settings_are_those_of_the_flags(bench, out):
    flags = [*TYPICAL, "--gradient_accumulation_steps=4", "--no_cuda"]
    printed = bench.cli("legacy", "run_lm_finetuning.py", *flags, "--print_yaml").out
    assert not out.exists()
    assert yaml.safe_load(printed)["train"] == {
        "epochs": 10,
        "batch_size": 4,
        "micro_batch": 1,
        "lr": 1e-5,
        "epsilon": 1e-6,
        "schedule": "constant",
        "warmup_steps": 4000,
        "weight_decay": 0,
        "clip_norm": 1,
        "device": "cpu",
        "precision": "fp16",
    }
    config = load_config(bench.write("equal.yaml", printed))
    assert (config.run, config.model.tokenizer) == (str(out), f"ru_transformers:{bench.folder}/yt.model")
    assert (config.checkpoint.keep, config.eval.every, config.unfreeze.level) == (30, 1000, 0)


def test_a_raised_level_takes_effect_with_the_output_folder_as_the_model(bench, out):
    def trained():
        before, after = (load_file(folder / "model.safetensors") for folder in (bench.model, out / "model"))
        changed = (name for name in before if not torch.equal(before[name], after[name]))
        return {name.removeprefix("transformer.").rpartition(".")[0] for name in changed}

    assert legacy(bench, "--do_train", "--max_steps=2", "--unfreeze_level=0").code == 0
    assert trained() == {"wte", "wpe", "h.0.ln_1"}
    again = legacy(
        bench, "--do_train", "--max_steps=4", "--unfreeze_level=1", "--model_name_or_path=out", "--seed=7"
    )
    assert (again.code, last_step(out), "--seed has no effect" in again.err) == (0, 4, True)
    first = {"wte", "wpe", "h.0.ln_1", "h.0.attn.c_attn", "h.0.attn.c_proj", "h.0.ln_2"}
    assert trained() == first | {"h.1.mlp.c_fc", "h.1.mlp.c_proj", "ln_f"}
    assert "raise it to train on" in legacy(bench, "--do_train", "--max_steps=4").err


def test_a_restart_may_drop_or_add_evaluation_flags_and_the_evaluation_set_stays(bench, out):
    evaluating = ["--do_eval", "--evaluate_during_training"]
    assert legacy(bench, "--do_train", "--max_steps=1", "--eval_data_file=valid", *evaluating).code == 0
    assert legacy(bench, "--do_train", "--max_steps=2").code == 0
    assert (last_step(out), Journal(RunDirectory.at(out)).config.data.eval) == (
        2,
        str(bench.folder / "valid/*.txt"),
    )

    assert legacy(bench, "--do_train", "--max_steps=1", "--output_dir=blind").code == 0
    late = legacy(
        bench, "--do_train", "--max_steps=2", "--output_dir=blind", "--eval_data_file=valid", *evaluating
    )
    late.refused("began without --eval_data_file")


def test_the_scripts_own_output_is_scored_and_gone_on_from_with_nothing_lost(bench, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(bench.model).eval()
    shape = {"n_ctx": 128, "n_positions": 128, "n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 400}
    shape |= {"num_labels": 1, "output_past": True, "pruned_heads": {}, "torchscript": False}
    masks = {f"transformer.h.{layer}.attn.bias": torch.ones(1, 1, 128, 128).tril() for layer in range(2)}
    bench.write("out/config.json", json.dumps(shape))  # from before there was a model_type
    torch.save(model.state_dict() | masks, out / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    bench.write("out/encoder.model", (tokenizer := foreign.youtokentome(True)).file)
    bench.write("out/sample.txt", "the script's")
    theirs = {path.name: path.read_bytes() for path in out.iterdir()}
    text = tiny.prose(20, 1, tiny.CYRILLIC)
    ids = torch.tensor([tokenizer.encode(text.replace("\n", " <|n|> "))[:32]])
    bench.write("valid/a.txt", text)
    flags = ["--model_name_or_path=out", "--tokenizer_class=YTEncoder", "--do_eval", "--eval_data_file=valid"]

    assert legacy(bench, *flags).code == 0
    expected = math.exp(model(ids, labels=ids).loss.item())
    assert results(out)["perplexity"] == pytest.approx(expected, rel=1e-4)
    flags += ["--do_train", "--save_steps=1", "--eval_all_checkpoints"]
    assert [legacy(bench, *flags, f"--max_steps={steps}").code for steps in (1, 2)] == [0, 0]
    assert records(out, "eval")[0]["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert results(out).keys() == {"perplexity", "perplexity_1", "perplexity_2"}
    assert results(out)["perplexity"] == pytest.approx(results(out)["perplexity_2"])
    theirs["sample-1.txt"] = theirs.pop("sample.txt")
    assert theirs == {name: (out / name).read_bytes() for name in theirs}
    assert Journal(RunDirectory.at(out)).config.model.tokenizer is None


def test_mlm_trains_an_encoder(bench, out):
    flags = [
        "--model_type=roberta",
        f"--model_name_or_path={tiny.write_encoder(bench.folder / 'e', 'roberta')}",
    ]
    flags += ["--mlm", "--mlm_probability=0.3", "--do_train", "--do_eval", "--eval_data_file=valid"]
    assert legacy(bench, *flags, "--max_steps=1").code == 0
    config = Journal(RunDirectory.at(out)).config
    assert (config.task, config.data.mask_rate) == ("masked", 0.3)
    assert results(out) == {"perplexity": records(out, "eval")[-1]["perplexity"]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--do_train --learning_rat3=1", "the nearest is --learning_rate"),
        ("--do_train --save_steps=often", "--save_steps"),
        ("--do_train --fp16_opt_level 02", "'O2'"),
        ("--do_train --gradient_accumulation_steps 0", "from 1 up"),
        ("--do_train --model_type=bert", "--mlm"),
        ("--do_train --train_data_file=none", "does not exist"),
        ("--do_train --tokenizer_class=YTEncoder --tokenizer_name=none.model", "none.model"),
        ("", "--do_train"),
    ],
)
def test_a_mistake_is_told_and_leaves_nothing(bench, out, flags, words):
    legacy(bench, *flags.split()).refused(words)
    assert not out.exists()


def test_a_folder_with_files_needs_the_flag_as_it_did(bench):
    flags = ["--output_dir=corpus", "--train_data_file=corpus", "--do_train"]
    bench.cli("legacy", *flags).refused("--overwrite_output_dir")


def test_every_flag_is_documented():
    flags = {each.name for each in fields(Flags)} - {"overrides", "given"}
    assert flags == set(re.findall(r"`--(\w+)`", MANUAL))
