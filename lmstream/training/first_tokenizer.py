"""Finds the tokenizer that a run without a sample began with, even if its base model is gone."""

from dataclasses import replace
from itertools import pairwise

import transformers

from lmstream.data.shard import Arrays, all_tokens
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.model.spec import ModelSpec
from lmstream.run.directory import RunDirectory
from lmstream.tokenizer.load import load_tokenizer
from lmstream.tokenizer.run_class import TEXT_PART, base_model_type
from lmstream.tokenizer.tokenizer import Tokenizer

_TOKENS_COMPARED = 200_000
_STRETCH = 512


def with_first_tokenizer(spec: ModelSpec, run: RunDirectory) -> ModelSpec:
    """For a checkpoint of a text part, the evaluation set tells whether the base was the whole model."""
    saved_type = spec.config.model_type
    if not saved_type.endswith(TEXT_PART) or base_model_type(run):  # which `load_tokenizer` has gone by
        return spec
    loaded = load_tokenizer(spec.name).beside(saved_type.removesuffix(TEXT_PART))
    whole = Tokenizer(loaded.pretrained, spec.tokenizer.end_id)
    if whole.fingerprint == spec.tokenizer.fingerprint:
        return spec
    blocks = EvaluationSet.read(run.evaluation_set).arrays
    # A tie goes to the whole model, as that is the form in which these families are published.
    if _pairs_reproduced(blocks, whole) < _pairs_reproduced(blocks, spec.tokenizer):
        return spec
    side_files = spec.side_files | loaded.files_for_model_type(saved_type)
    return replace(spec, tokenizer=whole, side_files=side_files)


def loads_otherwise_alone(spec: ModelSpec) -> bool:
    """Whether an earlier release, which did not know the run's class, would resume with another one."""
    if not spec.config.model_type.endswith(TEXT_PART):
        return False
    alone = transformers.AutoTokenizer.from_pretrained(spec.name, trust_remote_code=False)
    return type(alone) is not type(spec.tokenizer.pretrained)


def _pairs_reproduced(blocks: Arrays, tokenizer: Tokenizer) -> int:
    """Decodes the blocks and encodes them again. Counts the pairs of neighbouring tokens that come back."""
    tokens = all_tokens(blocks)
    reproduced = 0
    for start in range(0, min(len(tokens), _TOKENS_COMPARED), _STRETCH):
        ids = tokens[start : start + _STRETCH].tolist()
        again = tokenizer.plain_ids(tokenizer.decode(ids))
        reproduced += len(set(pairwise(ids)) & set(pairwise(again)))
    return reproduced
