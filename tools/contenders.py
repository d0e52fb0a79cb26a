"""One timed process of the speed benchmark: the Hugging Face Trainer, or lmstream.

Usage: python -m tools.contenders trainer|lmstream RECIPE_AS_JSON

Each trains to `steps`, going on from its own checkpoint if it has one, and saves once, at the end.
"""

import json
import resource
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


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

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def trainer(recipe: Recipe) -> dict[str, Any]:
    import numpy as np
    import torch
    import transformers

    ends: list[float] = []

    class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.get_device_module(recipe.device).synchronize()
            ends.append(time.time())

    model = transformers.AutoModelForCausalLM.from_pretrained(
        recipe.model, dtype=torch.float32, attn_implementation="sdpa"
    )
    model.config.use_cache = False
    arguments = transformers.TrainingArguments(
        recipe.folder,
        max_steps=recipe.steps,
        per_device_train_batch_size=recipe.micro_batch,
        gradient_accumulation_steps=recipe.batch_size // recipe.micro_batch,
        optim="adamw_torch_fused",
        weight_decay=0.01,
        lr_scheduler_type="constant",
        bf16=recipe.precision == "bf16",
        fp16=recipe.precision == "fp16",
        tf32=torch.cuda.get_device_capability()[0] >= 8 if recipe.device == "cuda" else None,
        use_cpu=recipe.device == "cpu",
        dataloader_pin_memory=recipe.device == "cuda",
        save_steps=10**9,
        logging_strategy="no",
        logging_nan_inf_filter=False,  # it would wait for a GPU in every micro-batch
        report_to="none",
        disable_tqdm=True,
    )
    blocks = [{"input_ids": row, "labels": row} for row in torch.from_numpy(np.load(recipe.tokens))]
    transformers.Trainer(model, arguments, train_dataset=blocks, callbacks=[Stopwatch()]).train(
        resume_from_checkpoint=any(Path(recipe.folder).glob("checkpoint-*"))
    )
    return {"ends": ends}


def lmstream(recipe: Recipe) -> dict[str, Any]:
    from lmstream import load_config, train
    from lmstream.run.records import RecordFile

    began = time.time()
    settings = {
        "run": recipe.folder,
        "model.name": recipe.model,
        "data.train": recipe.text,
        "data.cache": f"{recipe.folder}-cache",
        "data.block_size": recipe.block_size,
        "train.steps": recipe.steps,
        "train.batch_size": recipe.batch_size,
        "train.micro_batch": "auto" if recipe.precision == "auto" else recipe.micro_batch,
        "train.precision": recipe.precision,
        "train.device": recipe.device,
        "train.processes": 1,
        "train.schedule": "constant",
        "train.warmup_steps": 0,
        "log.every": 1,
        **dict.fromkeys(("eval.every", "sample.every", "checkpoint.every"), "off"),
    }
    train(load_config(None, settings))
    steps = [
        each
        for each in RecordFile(Path(recipe.folder, "metrics.jsonl")).of_kind("train")
        if each["time"] > began
    ]
    return {
        "ends": [each["time"] for each in steps],
        "mfu": [each["mfu"] for each in steps],
        "data": steps[-1]["time_shares"]["data"],
    }


def _peak_bytes(device: str) -> int:
    import torch

    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    given = Recipe(**json.loads(sys.argv[2]))
    result = {"trainer": trainer, "lmstream": lmstream}[sys.argv[1]](given)
    print(json.dumps(result | {"peak": _peak_bytes(given.device)}))
