"""What a fork server imports once, so that none of its processes has to.

It must start no thread and no tokenizer, which a fork would lose.
"""

import gc
from importlib import import_module
from importlib.util import find_spec

_MODULES = [
    "lmstream.cli.app",
    "lmstream.cli.commands.resume",
    "lmstream.cli.commands.train",
    "lmstream.engine.optimizers.adamw",
    "lmstream.engine.transforms",
    "lmstream.run.tensorboard",
    *(f"lmstream.training.hooks.{name}" for name in ("callbacks", "eval_runner", "sampling", "small_hooks")),
    "lmstream.training.run",
    "numpy.ma",
    "peft",
    "PIL.PngImagePlugin",
    "pytest",
    "tests.kit",
    "webdataset",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama", "qwen3")),
]
_IF_INSTALLED = ["awkward", "gigatoken"]

gc.disable()
for name in (*_MODULES, *filter(find_spec, _IF_INSTALLED)):
    import_module(name)
# transformers builds this table at its first load, which takes longer than a tiny run's steps.
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
import_module("tests.shortcuts").take_shortcuts()
# lmstream makes these at their first use in each process.
import_module("lmstream.run.events")._validator()
import_module("lmstream.base.key_scan")._scanner()
import_module("lmstream.base.start_cache")._code_version()
for name in ("SizedConfig", "Resolved"):
    getattr(import_module("lmstream.base.config.resolved"), name).model_rebuild()
import_module("typer.main").get_command(import_module("lmstream.cli.app").app)
gc.freeze()  # so that the collections in a run pass over the imports
gc.enable()
