"""Checks whether two models compute the same function, by comparing their logits on a few tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.engine.device.device import without_tf32
from lmstream.engine.model.fp32_math import fp32_math
from lmstream.engine.model.types import PreTrainedModel

PROBE_TEXTS = (
    "The ferry leaves at noon and is back before it gets dark",
    "7 of 12 lamps (in room 3) were still on , she said",
    "Wo ist der Hafen ? Где здесь порт ? 港 は どこ",
)
TOLERANCE = 1e-3  # logits are compared in fp32, where devices mostly differ by about 1e-5
_NOISE_MARGIN, _MOST_TOLERANCE = 10, 0.05  # for a model that magnifies fp32's rounding
_NOISY_BITS = 4
_TOKENS = 8
_ADDED_TOKENS = 16
_LOGITS = ("logits", "start_logits", "end_logits")
_MASKED_OUT = 1e30  # some models give forbidden tokens the lowest float as their logit
_MIN_SCALE = 0.1  # a regression's output may be near zero by chance


def added_ids(tokenizer: Tokenizer) -> list[int]:
    """The ids of the added tokens, the newest last, without those that frame or pad a text."""
    pretrained = tokenizer.pretrained
    framing = {getattr(pretrained, f"{role}_token_id") for role in ("bos", "pad", "sep", "cls")}
    return sorted(set(pretrained.get_added_vocab().values()) - framing)


def shortened(ids: Sequence[int], length: int) -> list[int]:
    """The last token stays, as BART and T5 classify by it."""
    return [*ids[:-1][: length - 1], ids[-1]]


def outputs_on(model: PreTrainedModel, tokens: Tensor) -> Any:
    """One forward pass of a model of any task, without a cache."""
    options = {"use_cache": False} if model.can_generate() else {}
    return model(input_ids=tokens, **options)


@contextmanager
def rounding_outputs(model: nn.Module, rounded: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Applies `rounded` to the fp32 output of each module that has no children."""

    def hook(_module: nn.Module, _inputs: object, output: object) -> object:
        return rounded(output) if isinstance(output, Tensor) and output.dtype == torch.float32 else output

    with ExitStack() as hooks:
        for module in model.modules():
            if not list(module.children()):
                hooks.enter_context(module.register_forward_hook(hook))
        yield


def _without_last_bits(values: Tensor) -> Tensor:
    return (values.view(torch.int32) >> _NOISY_BITS << _NOISY_BITS).view(torch.float32)


@dataclass(frozen=True)
class LogitProbe:
    """A few rows of tokens, and a model's logits for them."""

    tokens: Tensor
    logits: Tensor  # a row for each row of tokens

    @classmethod
    def of(cls, model: PreTrainedModel, tokenizer: Tokenizer) -> Self:
        rows = [tokenizer.pretrained(text)["input_ids"] for text in PROBE_TEXTS]
        width = min(_TOKENS, *map(len, rows))
        room = getattr(model.config.get_text_config(), "max_position_embeddings", 0) - width
        known = model.get_input_embeddings().weight.shape[0]
        added = [each for each in reversed(added_ids(tokenizer)) if each < known]
        added = added[: min(_ADDED_TOKENS, room) if room >= 0 else _ADDED_TOKENS]
        # The last token stays, as BART and T5 classify by it.
        return cls.on(model, torch.tensor([[*ids[: width - 1], *added[::-1], ids[-1]] for ids in rows]))

    @classmethod
    def on(
        cls, model: PreTrainedModel, tokens: Tensor, held: Mapping[str, torch.dtype] | None = None
    ) -> Self:
        """Runs `model`, in eval mode, under `fp32_math`. Keeps only the last position of per-token logits."""
        with torch.no_grad(), without_tf32(), fp32_math(model, held):
            outputs = outputs_on(model, tokens.to(model.device))
        logits = torch.cat([each for name, each in outputs.items() if name in _LOGITS], dim=1)
        return cls(tokens, (logits[:, -1] if logits.ndim == 3 else logits).float().cpu().contiguous())

    @staticmethod
    def max_bytes(tokenizer: Tokenizer) -> int:
        return 4 * len(PROBE_TEXTS) * int(tokenizer.size)

    def mismatch(
        self,
        model: PreTrainedModel,
        held: Mapping[str, torch.dtype] | None = None,
        found: "LogitProbe | None" = None,
    ) -> float | None:
        """The distance of the model's logits, which may be `found` already, unless rounding explains it.

        Huge attention scores, as in the small Pythias, magnify fp32's rounding a hundred times.
        """
        found = found or self.on(model, self.tokens, held)
        if (distance := self.distance(found)) <= TOLERANCE:
            return None
        with rounding_outputs(model, _without_last_bits):
            noise = found.distance(self.on(model, self.tokens, held))
        return None if distance <= min(_NOISE_MARGIN * noise, _MOST_TOLERANCE) else distance

    def distance(self, other: "LogitProbe") -> float:
        """Returns the largest difference in a row, relative to a typical logit, as the median of rows.

        The median ignores one outlier: on other hardware, an MoE router may break a near tie differently.
        """
        if self.logits.shape != other.logits.shape:
            return float("inf")
        own, others = (
            each.logits.nan_to_num(_MASKED_OUT).clamp(-_MASKED_OUT, _MASKED_OUT) for each in (self, other)
        )
        sizes = own.abs()[own.abs() < _MASKED_OUT]
        scale = max(_MIN_SCALE, float(sizes.median()) if len(sizes) else 0)
        return float((own - others).abs().amax(dim=1).median()) / scale
