"""One timed process of the speed benchmark: lmstream, or one of its peers.

Usage: python -m tools.benchmarks.contenders CONTENDER RECIPE_AS_JSON, which reports in FOLDER.json

Each trains to `steps`, going on from its own checkpoint if it has one, and saves once, at the end.
Or, unless the recipe `finishes`, it begins a long run and is cut off after so many steps, with no save.
"""

import json
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

_LONG_RUN = 100_000  # steps
_RANK = 16
# The settings that lmstream gets for each way of training. `_model_for_trainer` does the same for the peer.
METHODS: dict[str, dict[str, Any]] = {
    "full": {},
    "8bit": {"train.optimizer": "adamw8bit"},
    "bf16-8bit": {"train.optimizer": "adamw8bit", "train.weights": "bf16"},
    "lora": {"lora.rank": _RANK},
    "nf4": {"lora.rank": _RANK, "lora.base": "nf4"},
}


@dataclass(frozen=True)
class Recipe:
    model: str
    text: str
    tokens: str  # that text as blocks, in a .npy file
    folder: str
    block_size: int
    batch_size: int
    micro_batch: int
    precision: str  # "auto" leaves it, and lmstream's micro-batch, at their defaults
    device: str
    steps: int
    finishes: bool = True
    compiled_trainer: bool = False  # the Trainer's torch_compile
    method: str = "full"  # a key of METHODS
    offline: bool = False  # on a GPU, transformers would otherwise fetch kernels from the Hub
    trainer_options: dict[str, Any] = field(default_factory=dict)  # in place of the usual ones

    @property
    def length(self) -> int:
        return self.steps if self.finishes else _LONG_RUN

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def peer(name: str, recipe: Recipe) -> dict[str, Any]:
    if name == "Unsloth":
        import unsloth  # noqa: F401  # it must come before transformers
    import torch

    ends: list[float] = []

    def on_step(_: int) -> None:
        torch.get_device_module(recipe.device).synchronize()
        ends.append(time.time())
        if not recipe.finishes and len(ends) == recipe.steps:
            _leave({"ends": ends}, recipe)

    run_trainer(recipe, on_step, peer=name)
    return {"ends": ends}


def run_trainer(
    recipe: Recipe, on_step: Callable[[int], None], backend: str = "inductor", peer: str = "Trainer"
) -> None:
    """`on_step` gets the number of each step that ends. `backend` is that of a compiled Trainer."""
    import numpy as np
    import torch
    import transformers

    class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, _arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            on_step(state.global_step)

    model = _model_for_unsloth(recipe) if peer == "Unsloth" else _model_for_trainer(recipe)
    options = {
        "output_dir": recipe.folder,
        "gradient_checkpointing": False,  # TRL's default saves memory, but is slower
        "max_steps": recipe.length,
        "torch_compile": recipe.compiled_trainer,
        "torch_compile_backend": backend if recipe.compiled_trainer else None,
        "per_device_train_batch_size": recipe.micro_batch,
        "gradient_accumulation_steps": recipe.batch_size // recipe.micro_batch,
        "optim": "adamw_bnb_8bit" if recipe.method.endswith("8bit") else "adamw_torch_fused",
        "weight_decay": 0.01,
        "lr_scheduler_type": "constant",
        "bf16": recipe.precision == "bf16",
        "fp16": recipe.precision == "fp16",
        "tf32": torch.cuda.get_device_capability()[0] >= 8 if recipe.device == "cuda" else None,
        "use_cpu": recipe.device == "cpu",
        "dataloader_pin_memory": recipe.device == "cuda",
        "save_steps": 10**9,
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,  # it would wait for a GPU in every micro-batch
        "report_to": "none",
        "disable_tqdm": True,
        **recipe.trainer_options,
    }
    tokens = np.load(recipe.tokens)
    if peer == "Trainer":
        blocks = [{"input_ids": row, "labels": row} for row in torch.from_numpy(tokens)]
        trainer = transformers.Trainer(model, transformers.TrainingArguments(**options), train_dataset=blocks)
    else:
        import datasets
        import trl

        trainer = trl.SFTTrainer(
            model,
            args=trl.SFTConfig(**options, max_length=recipe.block_size),
            train_dataset=datasets.Dataset.from_dict({"input_ids": tokens}),
            processing_class=transformers.AutoTokenizer.from_pretrained(recipe.model),
        )
    trainer.add_callback(Stopwatch())
    trainer.train(resume_from_checkpoint=any(Path(recipe.folder).glob("checkpoint-*")))


def _dtype(recipe: Recipe) -> Any:
    import torch

    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(recipe.precision, torch.float32)


def _model_for_unsloth(recipe: Recipe) -> Any:
    """It is fastest without its activation checkpointing."""
    from unsloth import FastLanguageModel

    is_lora = "lora.rank" in METHODS[recipe.method]
    model, _ = FastLanguageModel.from_pretrained(
        recipe.model,
        max_seq_length=recipe.block_size,
        dtype=_dtype(recipe),
        load_in_4bit=recipe.method == "nf4",
        full_finetuning=not is_lora,
        use_gradient_checkpointing=False,
        use_exact_model_name=True,
    )
    if not is_lora:
        return model
    return FastLanguageModel.get_peft_model(model, r=_RANK, lora_alpha=16, use_gradient_checkpointing=False)


def _model_for_trainer(recipe: Recipe) -> Any:
    """It skips `prepare_model_for_kbit_training`, whose fp32 copies and checkpointing would slow the peer."""
    import torch
    import transformers

    half = _dtype(recipe)
    options: dict[str, Any] = {"dtype": torch.float32 if recipe.method in ("full", "8bit") else half}
    if recipe.offline:
        options["use_kernels"] = False
    if recipe.method == "nf4":
        options["device_map"] = recipe.device
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=half,
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        recipe.model, attn_implementation="sdpa", **options
    )
    model.config.use_cache = False
    if "lora.rank" not in METHODS[recipe.method]:
        return model
    import peft

    adapters = peft.LoraConfig(r=_RANK, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters)


def lmstream_settings(recipe: Recipe) -> dict[str, Any]:
    return {
        "run": recipe.folder,
        "model.name": recipe.model,
        "data.train": recipe.text,
        "data.cache": f"{recipe.folder}-cache",
        "data.block_size": recipe.block_size,
        "train.steps": recipe.length,
        "train.batch_size": recipe.batch_size,
        "train.micro_batch": "auto" if recipe.precision == "auto" else recipe.micro_batch,
        "train.precision": recipe.precision,
        "train.device": recipe.device,
        "train.processes": 1,
        "train.schedule": "constant",
        "train.warmup_steps": 0,
        "log.every": 1,
        **dict.fromkeys(("eval.every", "sample.every", "checkpoint.every"), "off"),
        **METHODS[recipe.method],
    }


def lmstream(recipe: Recipe) -> dict[str, Any]:
    from lmstream import load_config, train
    from lmstream.base.run_directory import RunDirectory
    from lmstream.run.journal import Journal
    from lmstream.run.records import RecordFile

    began = time.time()

    def so_far() -> dict[str, Any]:
        records = RecordFile(Path(recipe.folder, "metrics.jsonl")).of_kind("train")
        steps = [each for each in records if each["time"] > began]
        return {"ends": [each["time"] for each in steps], "steps": steps}

    def with_settings() -> dict[str, Any]:
        config = Journal(RunDirectory.at(Path(recipe.folder))).config
        return so_far() | {"compiled": config.train.compile is True}

    def cut_off() -> None:
        while len(so_far()["ends"]) < recipe.steps:
            time.sleep(0.5)
        _leave(with_settings(), recipe)

    if not recipe.finishes:
        threading.Thread(target=cut_off, daemon=True).start()
    train(load_config(None, lmstream_settings(recipe)))
    return with_settings()


def _leave(result: dict[str, Any], recipe: Recipe) -> NoReturn:
    Path(f"{recipe.folder}.json").write_text(json.dumps(result | {"peak": peak_bytes(recipe.device)}))
    os._exit(0)


def peak_bytes(device: str) -> int:
    import torch

    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    given = Recipe(**json.loads(sys.argv[2]))
    contender = lmstream if sys.argv[1] == "lmstream" else partial(peer, sys.argv[1])
    _leave(contender(given), given)
