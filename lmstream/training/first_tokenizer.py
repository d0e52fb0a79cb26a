"""Finds the tokenizer that a run without a sample began with, even if its base model is gone."""

from dataclasses import replace
from itertools import pairwise

from lmstream.data.shard import Arrays, all_tokens
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.model.spec import ModelSpec
from lmstream.run.directory import RunDirectory
from lmstream.tokenizer.load import load_as_configured
from lmstream.tokenizer.run_class import TEXT_PART, base_model_type
from lmstream.tokenizer.tokenizer import Tokenizer

_TOKENS_COMPARED = 200_000
_STRETCH = 512


def with_first_tokenizer(spec: ModelSpec, run: RunDirectory) -> tuple[ModelSpec, bool]:
    """For a checkpoint of a text part, the evaluation set tells whether the whole model's class was used.

    Also returns whether it was, in which case an earlier release would have resumed with another.
    """
    saved_type = spec.config.model_type
    if not saved_type.endswith(TEXT_PART):
        return spec, False
    as_part = load_as_configured(spec.name)
    as_whole = as_part.beside(saved_type.removesuffix(TEXT_PART))
    if type(as_part.pretrained) is type(as_whole.pretrained):
        return spec, False
    part, whole = (Tokenizer(each.pretrained, spec.tokenizer.end_id) for each in (as_part, as_whole))
    blocks = EvaluationSet.read(run.evaluation_set).arrays
    lead = _pairs_reproduced(blocks, whole) - _pairs_reproduced(blocks, part)
    # If the base is gone too, a tie goes to the whole model, as these families are published in that form.
    was_whole = lead > 0 if lead else base_model_type(run) != saved_type
    loaded, tokenizer = (as_whole, whole) if was_whole else (as_part, part)
    side_files = spec.side_files | loaded.files_for_model_type(saved_type)
    return replace(spec, tokenizer=tokenizer, side_files=side_files), was_whole


def _pairs_reproduced(blocks: Arrays, tokenizer: Tokenizer) -> int:
    """Decodes the blocks and encodes them again. Counts the pairs of neighbouring tokens that come back."""
    tokens = all_tokens(blocks)
    reproduced = 0
    for start in range(0, min(len(tokens), _TOKENS_COMPARED), _STRETCH):
        ids = tokens[start : start + _STRETCH].tolist()
        again = tokenizer.plain_ids(tokenizer.decode(ids))
        reproduced += len(set(pairwise(ids)) & set(pairwise(again)))
    return reproduced
