"""Text samples."""

from collections.abc import Sequence

from lmstream.data.order import seed_for
from lmstream.engine.engine import Engine
from lmstream.progress import Watch


def write_samples(engine: Engine, prompts: Sequence[str], tokens: int, seed: int, watch: Watch) -> list[str]:
    """The same seed at every step, so that what changes between samples is the model."""
    texts: list[str] = []

    def show(passes: float) -> None:
        watch("sampling", min(1, (len(texts) + passes / tokens) / len(prompts)))

    for prompt in prompts:
        # Training seeds itself before every micro-batch, so this disturbs nothing.
        engine.device.seed(seed_for("sample", seed, len(texts)))
        with engine.layers.telling(show):
            texts.append(engine.sample(prompt, tokens))
    return texts
