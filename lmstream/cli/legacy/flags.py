"""Parses the flags of run_lm_finetuning.py. Like that script, it uses argparse, so abbreviations work."""

import argparse
import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import NoReturn, get_args

from lmstream.base.errors import InputError

_REMEDY = "docs/reference/legacy.md lists the flags"
_CHOICES = {"fp16_opt_level": ["O0", "O1", "O2", "O3"]}


@dataclass(frozen=True)
class Flags:
    """The flags of run_lm_finetuning.py, with that script's defaults."""

    train_data_file: str = ""
    eval_data_file: str = ""
    output_dir: str = ""
    cache_dir: str = ""
    overwrite_output_dir: bool = False
    overwrite_cache: bool = False

    model_type: str = ""
    model_name_or_path: str = "bert-base-cased"
    config_name: str = ""
    tokenizer_name: str = ""
    tokenizer_class: str = ""
    do_lower_case: bool = False
    block_size: int = -1
    mlm: bool = False
    mlm_probability: float = 0.15

    do_train: bool = False
    do_eval: bool = False
    evaluate_during_training: bool = False
    eval_all_checkpoints: bool = False

    per_gpu_train_batch_size: int = 4
    per_gpu_eval_batch_size: int = 4
    gradient_accumulation_steps: int = 1
    learning_rate: float = 5e-5
    weight_decay: float = 0.0
    adam_epsilon: float = 1e-6
    max_grad_norm: float = 1.0
    warmup_samples: int = 0
    warmup_steps: int = 0  # a flag of the script's earlier versions
    lr_decay: bool = False
    num_train_epochs: float = 1.0
    max_steps: int = -1
    unfreeze_level: int = -1

    logging_steps: int = 50
    eval_steps: int = 100
    save_steps: int = 50
    save_total_limit: int | None = None

    fp16: bool = False
    fp16_opt_level: str = "O1"
    no_cuda: bool = False
    local_rank: int = -1
    seed: int = 42
    server_ip: str = ""
    server_port: str = ""

    print_yaml: bool = False  # this and the overrides are lmstream's additions
    overrides: list[str] = field(default_factory=list)
    given: list[str] = field(default_factory=list)  # the names of the flags on the command line


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message, _REMEDY)


def parse_flags(arguments: Sequence[str]) -> Flags:
    parser, known = _Parser(add_help=False, argument_default=argparse.SUPPRESS), []
    for each in fields(Flags):
        if each.name in ("overrides", "given"):
            continue
        known.append(name := f"--{each.name}")
        # torch's launcher now writes --local-rank.
        names = [name, name.replace("_", "-")] if each.name in ("local_rank", "print_yaml") else [name]
        if each.type is bool:
            parser.add_argument(*names, action="store_true")
        else:
            kind = int if get_args(each.type) else each.type
            assert callable(kind)
            parser.add_argument(*names, type=kind, choices=_CHOICES.get(each.name))
    found, rest = parser.parse_known_args([{"--print": "--print_yaml"}.get(each, each) for each in arguments])
    for argument in rest:
        if argument.startswith("-"):
            [nearest] = difflib.get_close_matches(name := argument.partition("=")[0], known, 1, 0)
            raise InputError(f"unknown flag {name}", f"the nearest is {nearest}; {_REMEDY}")
    # Ignore the script's name, so that the whole old command can follow `lmstream legacy`.
    overrides = [each for each in rest if "=" in each or not each.endswith(".py")]
    flags = Flags(**vars(found), overrides=overrides, given=list(vars(found)))
    _check(flags)
    return flags


def _check(flags: Flags) -> None:
    for name in ("output_dir", "train_data_file"):
        if not getattr(flags, name):
            raise InputError(f"--{name} is missing", "give --output_dir and --train_data_file at least")
    for name in ("per_gpu_train_batch_size", "per_gpu_eval_batch_size", "gradient_accumulation_steps"):
        if getattr(flags, name) < 1:
            raise InputError(f"--{name} cannot be {getattr(flags, name)}", "give a whole number from 1 up")
    if not (flags.do_train or flags.do_eval or flags.print_yaml):
        raise InputError("there is nothing to do", "add --do_train, --do_eval or --print_yaml")
    if flags.model_type in ("bert", "roberta", "distilbert") and not flags.mlm:
        raise InputError(f"--model_type={flags.model_type} learns by filling in masks", "add --mlm")
