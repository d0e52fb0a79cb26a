"""Generates text samples from the model during training."""

from collections.abc import Sequence

from lmstream.data.order import seed_for
from lmstream.engine.engine import Engine
from lmstream.formats import SeedTag
from lmstream.progress import ProgressCallback


def generate_samples(
    engine: Engine, prompts: Sequence[str], tokens: int, seed: int, on_progress: ProgressCallback
) -> list[str]:
    """Continues each prompt. Every step uses the same seeds, so samples differ only as the model does."""
    texts: list[str] = []

    def show(passes: float) -> None:
        on_progress("sampling", min(1, (len(texts) + passes / tokens) / len(prompts)))

    for prompt in prompts:
        # Training reseeds before every micro-batch, so seeding here does not affect it.
        engine.device.seed(seed_for(SeedTag.SAMPLE, seed, len(texts)))
        with engine.layers.reporting(show):
            texts.append(engine.sample(prompt, tokens))
    return texts
