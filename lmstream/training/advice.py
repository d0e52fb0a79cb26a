"""Advice that `lmstream check` gives on a recipe. docs/recipes.md has the evidence."""

from collections.abc import Iterator

from lmstream.config.schema import Config

# For each recipe: the usual learning rate, and the lowest and highest that are not far from it.
_RATES = {
    "full fine-tuning": (1e-4, 2e-6, 1e-3),
    "LoRA": (5e-4, 1e-4, 5e-3),
    "training from scratch": (6e-4, 1e-4, 1e-2),
}


def rate_warnings(config: Config) -> Iterator[str]:
    is_new = config.model.from_scratch
    recipe = "LoRA" if config.lora.rank else "training from scratch" if is_new else "full fine-tuning"
    (usual, lowest, highest), rate = _RATES[recipe], config.train.lr
    if not lowest <= rate <= highest:
        risk = "low, so the model will learn slowly" if rate < lowest else "high, so the model may diverge"
        yield f"for {recipe}, train.lr={rate:g} is {risk}: try train.lr={usual:g}"
