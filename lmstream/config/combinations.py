"""Refuses settings that are valid one by one, but contradict each other."""

from lmstream.config.registry import OPTIMIZERS
from lmstream.config.schema import Config, LoraSettings
from lmstream.config.sources import sources_of
from lmstream.errors import InputError


def check_combinations(config: Config) -> None:
    settings, unfreeze = config.train, config.unfreeze
    gradual = unfreeze.at is not None
    for wrong, cause, remedy in [
        (
            len(sources_of(config.data.train)) > 1 and not (settings.steps or settings.tokens),
            "a mix of sources has no one epoch to end at",
            "set train.steps or train.tokens",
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
            settings.parallel == "fsdp" and not OPTIMIZERS[settings.optimizer].supports_fsdp,
            f"train.optimizer={settings.optimizer} cannot work on the shards of train.parallel=fsdp",
            "set train.optimizer=adamw, or train.parallel=ddp",
        ),
    ]:
        if wrong:
            raise InputError(cause, remedy)
