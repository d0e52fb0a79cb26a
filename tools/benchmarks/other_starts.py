"""Starts for a new vocabulary that the language benchmark compares with lmstream's own.

means              lmstream's transfer, without the corpus's token counts.
norms-frequencies  Transfer, with the new embeddings rescaled to spread as widely as the shared ones.
focus-frequencies  FOCUS (Dobler and de Melo 2023), with co-occurrence counts in place of fastText.
"""

from pathlib import Path

import torch
import transformers
from torch import Tensor

from lmstream.data.texts.records import Text
from lmstream.engine.model.saving import write_model
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.model.transfer import ProbeBatch, match_frequencies
from lmstream.engine.model.weights import open_model

STARTS = ("means", "norms-frequencies", "focus-frequencies")
_WINDOW, _CONTEXTS, _WIDTH = 5, 2000, 100
_FEWEST_USES = 10
_BLOCK = 128


def write(start: str, name: str, tokenizer: Path, text: Path, folder: Path) -> Path:
    if folder.exists():
        return folder
    torch.manual_seed(0)
    spec = load_model_spec(name, str(tokenizer))
    model = open_model(spec, transformers.AutoModelForCausalLM, spec.config, new_head=False)
    ids = torch.tensor(spec.tokenizer.encode([Text("", text.read_text("utf-8"))]).ids.astype("int64"))
    embeddings, new = model.get_input_embeddings().weight.data, model.new_tokens
    if start.startswith("focus"):
        _focus(embeddings, ~new, ids)
    if start.startswith("norms"):
        _match_norms(embeddings, new)
    if start.endswith("frequencies"):
        blocks = ids[: len(ids) // _BLOCK * _BLOCK].view(-1, _BLOCK)
        blocks = blocks[torch.randperm(len(blocks))]
        match_frequencies(model, blocks, ProbeBatch(blocks[:, :-1], blocks[:, 1:]), lambda _: None)
    write_model(model, spec, folder, model.dtype)
    return folder


def _match_norms(embeddings: Tensor, new: Tensor) -> None:
    """Means of a few letters lie close together. This spreads them as widely as the shared tokens lie."""
    fresh, shared = embeddings[new], embeddings[~new]
    reach = (shared - shared.mean(0)).norm(dim=1).mean()
    embeddings[new] = fresh.mean(0) + reach * torch.nn.functional.normalize(fresh - fresh.mean(0))


def _focus(embeddings: Tensor, shared: Tensor, ids: Tensor) -> None:
    """Dobler and de Melo 2023: a new token is a sparse mean of the shared tokens that are used like it.

    Likeness comes from factored co-occurrence counts here, and from fastText there. A rare token keeps
    the mean of its spelling.
    """
    uses = torch.bincount(ids, minlength=len(embeddings))
    vectors, known = _usage_vectors(ids, uses), uses >= _FEWEST_USES
    new, anchors = known & ~shared, known & shared
    embeddings[new] = _sparsemax(vectors[new] @ vectors[anchors].T) @ embeddings[anchors]


def _usage_vectors(ids: Tensor, uses: Tensor) -> Tensor:
    column = torch.full_like(uses, _CONTEXTS)
    column[uses.topk(_CONTEXTS).indices] = torch.arange(_CONTEXTS)
    counts = torch.zeros(len(uses), _CONTEXTS + 1)
    for gap in range(1, _WINDOW + 1):
        for token, context in [(ids[gap:], ids[:-gap]), (ids[:-gap], ids[gap:])]:
            counts.index_put_((token, column[context]), torch.tensor(1 / gap), accumulate=True)
    surprise = (
        (counts * counts.sum() / counts.sum(0) / counts.sum(1, keepdim=True).clamp(min=1)).log().clamp(min=0)
    )
    left, sizes, _ = torch.svd_lowrank(surprise, _WIDTH)
    return torch.nn.functional.normalize(left * sizes.sqrt())


def _sparsemax(scores: Tensor) -> Tensor:
    ranked = scores.sort(descending=True).values
    thresholds = (ranked.cumsum(1) - 1) / torch.arange(1, ranked.shape[1] + 1)
    return (scores - thresholds.gather(1, (ranked > thresholds).sum(1, keepdim=True) - 1)).clamp(min=0)
