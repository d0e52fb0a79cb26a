"""Translates the flags of run_lm_finetuning.py into settings, and lists the flags that have no effect."""

import os
from collections.abc import Iterator
from pathlib import Path

from lmstream.base.config import values
from lmstream.base.config.dotted import Settings
from lmstream.cli.legacy.flags import Flags

_RARE_LOG_INTERVAL = "15m"
_NEVER_ANY_EFFECT = {
    "model_type": "the model's config.json names its architecture",
    "config_name": "the model's own config.json is used",
    "do_lower_case": "the tokenizer's files say whether it lowers case",
    "cache_dir": "HF_HOME says where models are downloaded to",
    "overwrite_cache": "the cache is never stale; `lmstream cache --clear` empties it",
    "local_rank": "the launcher's environment gives the rank",
    "server_ip": "no debugger is attached",
    "server_port": "no debugger is attached",
}


def settings_for(flags: Flags, devices: int) -> Settings:
    batch_size = flags.per_gpu_train_batch_size * devices * flags.gradient_accumulation_steps
    keep = max(0, flags.save_total_limit or 0)
    saving = flags.save_steps > 0
    final_evaluation = "auto" if flags.do_eval else "off"
    settings = {
        "run": flags.output_dir,
        "task": "masked" if flags.mlm else "causal",
        "seed": flags.seed,
        "model.name": flags.model_name_or_path,
        "model.tokenizer": _tokenizer(flags),
        "unfreeze.level": flags.unfreeze_level if flags.unfreeze_level >= 0 else None,
        "data.train": _texts_in(flags.train_data_file),
        "data.eval": _texts_in(flags.eval_data_file) if flags.eval_data_file else None,
        "data.block_size": flags.block_size if flags.block_size > 0 else None,
        "data.mask_rate": flags.mlm_probability if flags.mlm else None,
        "train.steps": flags.max_steps if flags.max_steps > 0 else None,
        "train.epochs": None if flags.max_steps > 0 else flags.num_train_epochs,
        "train.batch_size": batch_size,
        "train.micro_batch": flags.per_gpu_train_batch_size,
        "train.lr": flags.learning_rate,
        "train.epsilon": flags.adam_epsilon,
        "train.schedule": "cosine" if flags.lr_decay else "constant",
        "train.warmup_steps": flags.warmup_samples // batch_size or flags.warmup_steps,
        "train.weight_decay": flags.weight_decay,
        "train.clip_norm": flags.max_grad_norm,
        "train.device": "cpu" if flags.no_cuda else None,
        "train.precision": "fp16" if flags.fp16 and flags.fp16_opt_level != "O0" else "fp32",
        "checkpoint.every": flags.save_steps if saving else "off",
        "checkpoint.keep": keep or None,
        "checkpoint.milestones": flags.save_steps if saving and not keep else None,
        "eval.every": flags.eval_steps if flags.evaluate_during_training else final_evaluation,
        "eval.blocks": None if _evaluates(flags) or flags.eval_data_file else 0,
        "eval.micro_batch": flags.per_gpu_eval_batch_size,
        "log.every": flags.logging_steps if flags.logging_steps > 0 else _RARE_LOG_INTERVAL,
    }
    return {key: value for key, value in settings.items() if value is not None}


def ignored_flag_warnings(flags: Flags) -> Iterator[str]:
    """Yields a warning for each given flag that has no effect."""
    only_when = {
        "mlm_probability": (flags.mlm, "there is no --mlm"),
        "fp16_opt_level": (flags.fp16, "there is no --fp16"),
        "eval_steps": (flags.evaluate_during_training, "there is no --evaluate_during_training"),
        "eval_all_checkpoints": (flags.do_eval, "there is no --do_eval"),
        "eval_data_file": (_evaluates(flags), "there is no --do_eval or --evaluate_during_training"),
        "per_gpu_eval_batch_size": (_evaluates(flags), "there is no --do_eval or --evaluate_during_training"),
        "num_train_epochs": (flags.max_steps <= 0, "--max_steps is the length"),
        "warmup_steps": (not flags.warmup_samples, "--warmup_samples is the warm-up"),
        "tokenizer_class": (_has_script_encoder(flags), "the tokenizer's files name its class"),
    }
    reasons = _NEVER_ANY_EFFECT | {name: why for name, (applies, why) in only_when.items() if not applies}
    for name in flags.given:
        if name in reasons:
            yield f"--{name} has no effect: {reasons[name]}"
    if flags.fp16 and flags.fp16_opt_level in ("O2", "O3"):
        yield f"--fp16_opt_level {flags.fp16_opt_level} runs as O1 does: torch.amp, with weights in fp32"


def _evaluates(flags: Flags) -> bool:
    return flags.do_eval or flags.evaluate_during_training


def _has_script_encoder(flags: Flags) -> bool:
    return flags.tokenizer_class in ("YTEncoder", "SPEncoder")


def _tokenizer(flags: Flags) -> str | None:
    """Returns `model.tokenizer`, or None to use the model's own, such as an encoder.model in its folder."""
    if flags.tokenizer_name in ("", flags.model_name_or_path):
        return None
    prefix = values.RU_TRANSFORMERS if _has_script_encoder(flags) else ""
    return prefix + flags.tokenizer_name


def _texts_in(location: str) -> str:
    """Narrows a folder to its own *.txt files, as the script does: its subfolder has pickles named *.txt."""
    has_texts = os.path.isdir(location) and any(Path(location).glob("*.txt"))
    return os.path.join(location, "*.txt") if has_texts else location
