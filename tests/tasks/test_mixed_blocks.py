"""Batches that hold blocks of documents beside blocks of conversations."""

import numpy as np
import pytest
import torch

from lmstream.data.shard import block_at, gather
from lmstream.data.texts.records import Text
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from lmstream.engine.tasks.chat.task import as_chat_model, chat_task
from lmstream.engine.tasks.next_token import CONTINUES_TEXT
from tests.tasks.test_chat import TALK, encoded, loss_alone, losses
from tools import tiny

WIDTH = 128


def shards(chat_model):
    spec = load_model_spec(str(chat_model))
    texts = [Text("a.txt", tiny.prose(8, seed)) for seed in range(20)]
    talk = [*TALK[1:3], {"role": "user", "content": "<|endoftext|>"}, TALK[-1]]  # it holds the end token
    documents = causal_task(spec, WIDTH, "pack").encoder.encode(texts)
    return spec, talk, documents, encoded(chat_task(spec, WIDTH), {"messages": talk}).unpadded()


def summed_loss(model, ids):
    ids = torch.tensor([ids])
    return float(model(input_ids=ids, labels=ids).loss) * (ids.shape[1] - 1) if ids.shape[1] > 1 else 0.0


@pytest.mark.parametrize("kind", ["causal", "isolated", "chat"])
@torch.no_grad()
def test_each_kind_of_block_has_the_loss_that_transformers_gives_it_alone(chat_model, kind):
    spec, talk, documents, talks = shards(chat_model)
    task = chat_task(spec, WIDTH) if kind == "chat" else causal_task(spec, WIDTH, "pack", kind == "isolated")
    blocks = gather([(documents, 0), (talks, 0), (documents, 1)])
    engine, found = losses(task, blocks)
    expected = []
    for row in documents.arrays["tokens"][:2].astype(int):
        cuts = np.flatnonzero(row[:-1] == spec.tokenizer.end_id) + 1
        assert len(cuts) > 1
        texts = np.split(row, cuts) if kind == "isolated" else [row]
        expected.append(sum(summed_loss(engine.model, text.tolist()) for text in texts))
    expected.insert(1, float(loss_alone(engine.model, spec.tokenizer.pretrained, talk)))
    assert found == pytest.approx(expected, rel=1e-5)
    inputs = {name: torch.tensor(each) for name, each in task.objective.model_inputs(blocks).items()}
    by_labels = engine.model(**inputs, use_cache=False).loss * task.objective.count_targets(blocks).sum()
    assert float(by_labels) == pytest.approx(sum(expected), rel=1e-5)


def test_a_causal_task_becomes_a_chat_model_without_a_change_to_its_blocks(chat_model):
    spec, _, documents, talks = shards(chat_model)
    causal = causal_task(spec, WIDTH, "pack")
    task = as_chat_model(causal)
    assert task.encoder is causal.encoder
    assert gather([(documents, 0)]).keys() == {"tokens"}
    assert "positions" not in task.objective.collate(documents.arrays)
    assert task.objective.stop_ids == chat_task(spec, WIDTH).objective.stop_ids != causal.objective.stop_ids
    assert not hasattr(task.objective.model_config(), CONTINUES_TEXT)
    greeting, question = task.presenter.prompts(documents.arrays)
    assert greeting == "Hello"
    assert tiny.prose(8, 0)[:10] in question
    [asked] = task.presenter.prompts(gather([(documents, 0), (talks, 0)]))
    assert "Say: Hi" in asked
    assert task.presenter.describe_block(block_at(documents.arrays, 0))["loss_mask"] == [0] + [1] * 127
