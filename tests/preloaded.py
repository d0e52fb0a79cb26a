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
    "lmstream.run.tensorboard",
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
gc.freeze()  # so that the collections in a run pass over the imports
gc.enable()
