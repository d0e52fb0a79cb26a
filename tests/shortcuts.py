"""Spares each tiny run some work that is slow beside its steps, and that no test looks at."""

import gc
import os
from functools import cache

import torch
import typer.main

from lmstream.engine.model import flops
from lmstream.training.launch import launch


def take_shortcuts():
    # transformers would start a pool of threads to read a few kilobytes.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    # Each start measures the processor's speed, and larger matrices take long.
    flops._SIZES["cpu"] = (128,)
    # typer would build every command anew for each call.
    typer.main.get_command = cache(typer.main.get_command)
    # By default, Python looks for garbage after every 700 new objects.
    gc.set_threshold(20_000)
    # Each run would pass over all that its test has imported and built, once to look and once to collect.
    launch.gc_is_frozen = _freeze
    _skip_drawing_without_values()


def _freeze():
    gc.freeze()
    return True


def _skip_drawing_without_values():
    """A model is built on the meta device before it is loaded. There, torch emulates each draw in Python."""
    draw = torch.nn.init._no_grad_normal_

    def draw_if_real(tensor, *arguments):
        return tensor if tensor.is_meta else draw(tensor, *arguments)

    torch.nn.init._no_grad_normal_ = draw_if_real
