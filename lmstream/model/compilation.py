"""torch.compile for a model's layers. It fuses norms, activations, rotary embeddings and casts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lmstream import phrases
from lmstream.device.device import is_out_of_memory
from lmstream.errors import InputError
from lmstream.model.layers import layers_of

_MOST_SHAPES = 64


class CompileError(InputError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"torch cannot compile the model: {cause}", "install a C++ compiler, or set train.compile=false"
        )
        # For a run that left `train.compile` to lmstream, and goes on without.
        self.advice = (
            f"steps are slower, as torch cannot compile the model (is a C compiler installed?): {cause}"
        )


def compile_layers(model: nn.Module) -> None:
    """Layer by layer: one compilation serves them all, and the hooks between them stay outside it."""
    for layer in layers_of(model):
        # For each shape anew: what shapes came before must not change the kernels, or a resume would.
        layer.forward = torch.compile(layer.forward, dynamic=False)


@contextmanager
def compiling(wanted: bool) -> Iterator[None]:
    """Only training's passes are compiled. Samples alone would use up the compilations that torch allows."""
    from torch._dynamo import config, exc

    try:
        with (
            config.patch(recompile_limit=_MOST_SHAPES),
            torch.compiler.set_stance("default" if wanted else "force_eager"),
        ):
            yield
    except exc.TorchDynamoException as error:
        if is_out_of_memory(error):
            raise
        raise CompileError(phrases.first_line(getattr(error, "inner_exception", error))) from error
