"""Checks between settings: those that contradict each other, and those that this run would ignore."""

import re
from collections.abc import Iterable

from lmstream.base.config import dotted
from lmstream.base.config.conditions import around_text
from lmstream.base.config.registry import OPTIMIZERS
from lmstream.base.config.schema import Config, DataSettings, LoraSettings
from lmstream.base.config.sources import CONVERSATIONS, KIND_OF_TASK, kinds_in, reweighted, sources_of
from lmstream.base.config.traits import Tasks, Trait
from lmstream.base.errors import InputError

WITHOUT_FIELDS = {"plain", "html", "pdf", "docx", "epub", "fb2", "warc"}
_ARCHIVES = {"tar", "zip"}  # they may hold files of any kind
_FOR_ADAM = ["train.epsilon", "train.betas"]
_FOR_READING = [
    "data.where",
    "data.template",
    "data.language",
    "data.split",
    "data.encoding",
    "data.text_field",
]

_Reason = tuple[object, str, list[str]]  # a condition, its description, and the settings that it makes unused


def check_combinations(config: Config) -> None:
    settings, unfreeze = config.train, config.unfreeze
    gradual, sources = unfreeze.at is not None, sources_of(config.data.train)
    entries = [entry for source in sources for entry in source.locations]
    for wrong, cause, remedy in [
        (
            len(sources) > 1 and not (settings.steps or settings.tokens or config.is_endless),
            "a mix of sources has no one epoch to end at",
            "set train.steps or train.tokens",
        ),
        (
            config.is_endless and settings.schedule in ("cosine", "linear"),
            f"train.schedule={settings.schedule} needs the run's length, and with"
            f" {'data.follow' if config.data.follow else 'train.epochs=inf'} there is none",
            "set train.schedule=wsd, and end the run with `lmstream finish`; or set train.steps",
        ),
        (
            config.data.follow and any(re.match("hf://(?!buckets/)", each) for each in entries),
            "data.follow cannot follow an hf:// repository, because a run keeps to one commit of it",
            "follow a folder or a bucket, or leave data.follow out",
        ),
        (
            not config.lora.rank and config.lora != LoraSettings(),
            "the lora settings have no effect without lora.rank",
            "set lora.rank, such as lora.rank=16, or leave them out",
        ),
        (
            config.model.embeddings != "transfer" and not config.model.tokenizer,
            "model.embeddings has no effect without model.tokenizer",
            "name another tokenizer, or leave it out",
        ),
        (
            config.lora.rank and config.model.from_scratch,
            "lora.rank would freeze the random weights of model.from_scratch",
            "leave out one of them",
        ),
        (
            config.data.replay_share and config.model.from_scratch,
            "with model.from_scratch there is no base model to write the text of data.replay",
            "leave out one of them",
        ),
        (
            config.lora.rank and (gradual or unfreeze.level is not None),
            "with lora.rank the layers stay frozen, so there is nothing to unfreeze",
            "leave out lora.rank, or the unfreeze settings",
        ),
        (
            gradual and unfreeze.level is not None,
            "unfreeze.at and unfreeze.level both say what is trained",
            "set one of them to null",
        ),
        (
            unfreeze.layers and not gradual,
            "unfreeze.layers has no effect without unfreeze.at",
            "set unfreeze.at, or unfreeze.layers=[]",
        ),
        (
            isinstance(unfreeze.at, list) and len(unfreeze.layers) not in (0, len(unfreeze.at)),
            "unfreeze.at and unfreeze.layers have different lengths",
            "give one number of layers for each step",
        ),
        (
            unfreeze.at == "plateau" and not (isinstance(config.eval.every, int) and config.eval.blocks),
            "unfreeze.at=plateau needs evaluations at set steps, or the clock would decide what is learned",
            "set eval.every to a number of steps, such as eval.every=500, and eval.blocks above 0",
        ),
        (
            config.lora.rank and settings.weights != "fp32",
            "train.weights is for full training, and LoRA's adapters are always in fp32",
            "leave it out, and set lora.base=bf16 for the frozen weights",
        ),
        (
            config.lora.base == "nf4" and settings.parallel == "fsdp",
            "train.parallel=fsdp cannot shard the packed weights of lora.base=nf4",
            "set lora.base=bf16, or train.parallel=ddp",
        ),
        (
            settings.parallel == "fsdp" and not OPTIMIZERS[settings.optimizer].supports_fsdp,
            f"train.optimizer={settings.optimizer} cannot work on the shards of train.parallel=fsdp",
            "set train.optimizer=adamw, or train.parallel=ddp",
        ),
    ]:
        if wrong:
            raise InputError(cause, remedy)
    if settings.lr != "auto":
        check_rates(settings.lr, settings.min_lr)


def check_rates(lr: float, min_lr: float) -> None:
    if min_lr > lr:
        raise InputError(f"train.min_lr={min_lr:g} is above train.lr={lr:g}", "lower train.min_lr")


def packs_whole(data: DataSettings) -> bool:
    """A rearranged text teaches nothing once it is cut, so data.fim implies data.packing=whole."""
    return data.packing == "whole" or data.fim > 0


def epochs_matter(config: Config) -> bool:
    """Whether train.epochs is read: as the run's length, or as the passes before a following run waits."""
    return config.data.follow or not (config.train.steps or config.train.tokens)


def check_epochs_change(changed: Iterable[str], wanted: Config) -> None:
    if "train.epochs" in changed and not epochs_matter(wanted):
        limit = "train.steps" if wanted.train.steps else "train.tokens"
        raise InputError(
            f"train.epochs has no effect while {limit} is set", f"change {limit}, or add {limit}=null"
        )


def live_changes(current: Config, asked: dotted.Settings) -> dotted.Settings:
    """Returns the parsed values of what `lmstream set` asks of a live run. Raises if one cannot apply now."""
    wanted = dotted.with_changes(current, asked)
    if mix := reweighted(current.data.train, wanted.data.train):
        wanted = dotted.with_changes(wanted, {"data.train": mix})
    values, changed = dotted.settings_of(wanted), dotted.differences(current, wanted)
    automatic = {key for key in dotted.keys_with(Trait.AUTO) if values[key] == "auto"}
    live = set(dotted.keys_with(Trait.LIVE)) - automatic  # only a start can pick the value of an `auto`
    live |= {"data.train"} if mix else set()
    if later := [key for key in changed if key not in live]:
        raise InputError(
            f"a change of {', '.join(later)} needs a restart, so nothing was changed",
            "stop the run, give the same `lmstream set` again, and resume the run",
        )
    check_epochs_change(changed, wanted)
    check_combinations(wanted)
    refuse_settings_of_other_tasks(wanted, kinds_known=False)
    return {key: values[key] for key in asked if key in live}


def refuse_settings_of_other_tasks(config: Config, kinds_known: bool = True) -> None:
    """Raises InputError: the usual cause is a forgotten `task`, and the run would learn the wrong thing.

    Until a start has looked at the sources, each may be of either kind.
    """
    given = dotted.settings_of(config)
    for key, tasks in _for_other_tasks(config, kinds_known).items():
        if not tasks.warn_only and given[key] not in (dotted.FIELDS[key].default, tasks.off):
            raise InputError(
                f"{key} has no effect on task={config.task}",
                f"leave it out, or set task to {' or '.join(tasks.names)}",
            )


def unused_settings(
    config: Config, kinds_of_file: Iterable[str], has_dropout: bool, has_router: bool
) -> list[str]:
    """Returns a warning for each unused setting that is not at its default. No `auto` may be left."""
    train, optimizer = config.train, OPTIMIZERS[config.train.optimizer]
    others = _for_other_tasks(config)
    given = dotted.differences(dotted.build(dotted.PLACEHOLDERS), config)
    for_evaluating = ["eval.micro_batch", "train.patience", "eval.retain", "eval.quiz"]
    if config.eval.retain == "off":
        del given["eval.retain"]
    reasons: list[_Reason] = [
        (
            True,
            f"task={config.task} does not use it",
            [key for key in others if given.get(key) != others[key].off],
        ),
        (
            kinds_in(config.task, config.data.train, config.data.eval) == {CONVERSATIONS},
            "no source holds documents",
            ["data.split", "data.short_texts", "data.packing", "data.fim"],
        ),
        (config.data.template, "data.template makes the text", ["data.text_field"]),
        (
            packs_whole(config.data),
            "texts are packed whole, which keeps short ones and keeps them apart",
            ["data.short_texts", "data.isolate_texts"],
        ),
        (not has_dropout, "this model has no dropout", ["model.dropout"]),
        (config.model.from_scratch, "model.from_scratch draws every weight anew", ["model.embeddings"]),
        (config.unfreeze.at != "plateau", "unfreeze.at is not plateau", ["unfreeze.min_gain"]),
        (
            train.epochs != "inf" and not epochs_matter(config),
            "train.steps or train.tokens sets the length",
            ["train.epochs"],
        ),
        (not optimizer.is_adam, f"{train.optimizer.capitalize()} does not use it", _FOR_ADAM),
        (train.schedule == "constant" and not train.patience, "train.schedule is constant", ["train.min_lr"]),
        (
            train.router_loss is False and not has_router,
            "this model has no router loss",
            ["train.router_loss"],
        ),
        (not train.device.startswith("cuda"), "only CUDA has TF32", ["train.tf32"]),
        (not train.device.startswith("cuda"), "only CUDA has memory of its own", ["train.offload"]),
        (
            (train.device, train.precision, train.fast_path, train.compile) != ("cpu", "fp32", True, False),
            "it needs a CPU, fp32, train.fast_path and no compiling",
            ["train.cpu_kernels"],
        ),
        (train.processes == 1, "the run has one process", ["train.process_timeout"]),
        (train.processes == 1 and train.parallel == "fsdp", "the run has one process", ["train.parallel"]),
        (config.eval.every == "off", "eval.every is off", for_evaluating),
        (config.eval.blocks == 0, "eval.blocks is 0", ["data.eval", *for_evaluating]),
        (not config.data.replay_share, "data.replay is 0", ["data.replay_tokens"]),
        (config.sample.every == "off", "sample.every is off", ["sample.prompts", "sample.tokens"]),
    ]
    # The files of data.eval may be of other kinds. Look only if needed: a million names take a second.
    if given.keys() & _FOR_READING and not config.data.eval:
        reasons += _reasons_in_files(
            set(kinds_of_file), config.data.template, is_supervised="data.split" in others
        )
    unused = {key: why for applies, why, keys in reversed(reasons) if applies for key in keys if key in given}
    return [f"{key} has no effect: {why}" for key, why in sorted(unused.items())]


def _for_other_tasks(config: Config, kinds_known: bool = True) -> dict[str, Tasks]:
    """A source of another task's kind reads that task's settings."""
    kinds = kinds_in(config.task, config.data.train, config.data.eval)
    if kinds and not kinds_known:
        kinds = set(KIND_OF_TASK.values())
    reading = {config.task, *(task for task, kind in KIND_OF_TASK.items() if kind in kinds)}
    return {key: tasks for key, tasks in dotted.metadata(Tasks).items() if reading.isdisjoint(tasks.names)}


def _reasons_in_files(kinds: set[str], template: str | None, is_supervised: bool) -> list[_Reason]:
    return [
        (kinds == {"portable"}, "portable shards are read and tokenized already", _FOR_READING),
        (not kinds & {*WITHOUT_FIELDS, *_ARCHIVES}, "the corpus has no plain text file", ["data.split"]),
        (kinds <= WITHOUT_FIELDS and not is_supervised, "the corpus is plain text", ["data.text_field"]),
        (kinds <= WITHOUT_FIELDS, "the corpus has no records with fields", ["data.where"]),
        (
            kinds <= WITHOUT_FIELDS and not around_text(template or ""),
            "the corpus has no records with fields, and a file has only {path} and one {text}",
            ["data.template"],
        ),
        (kinds <= {"parquet", "arrow"}, "Parquet and Arrow always hold UTF-8", ["data.encoding"]),
    ]
