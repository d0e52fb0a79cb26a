"""torch.compile for a model's layers. It fuses norms, activations, rotary embeddings and casts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.engine.device.device import is_out_of_memory
from lmstream.engine.model.layers import layers_of

_RECOMPILE_LIMIT = 64


class CompileError(InputError):
    """Raised when torch.compile fails, usually because no C++ compiler is installed."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"torch cannot compile the model: {cause}", "install a C++ compiler, or set train.compile=false"
        )
        # The warning for a run with train.compile=auto, which continues uncompiled.
        problem = "steps are slower, as torch cannot compile the model (is a C compiler installed?)"
        self.advice = f"{problem}: {cause}"


def compile_layers(model: nn.Module) -> None:
    """Compiles each layer separately, so that they share one compilation and their hooks stay outside it."""
    for layer in layers_of(model):
        # Static shapes: dynamic kernels depend on the shapes seen before, so a resume would differ.
        layer.forward = torch.compile(layer.forward, dynamic=False)


@contextmanager
def compiling(wanted: bool) -> Iterator[None]:
    """Compiles only if `wanted`, as training is: sampling alone would exhaust the recompile limit."""
    from torch._dynamo import config, exc

    stance = "default" if wanted else "force_eager"
    # Without the second, a layer under activation checkpointing would run uncompiled, with no warning.
    options = {"recompile_limit": _RECOMPILE_LIMIT, "skip_fwd_side_effects_in_bwd_under_checkpoint": True}
    try:
        with config.patch(options), torch.compiler.set_stance(stance):
            yield
    except exc.TorchDynamoException as error:
        if is_out_of_memory(error):
            raise
        raise CompileError(phrases.first_line(getattr(error, "inner_exception", error))) from error
