"""lmstream's own model transforms. `MODEL_TRANSFORMS` in base/config/registry.py has their order."""

from functools import partial

import numpy as np
import torch

from lmstream.base.config.schema import Config
from lmstream.base.formats import SeedTag
from lmstream.data.loader import Position
from lmstream.data.order import seed_for
from lmstream.data.shard import rows
from lmstream.engine.memory import usable_memory
from lmstream.engine.model import freezing, lora
from lmstream.engine.model.experts import use_grouped_products
from lmstream.engine.model.fast_path import fuse_activations
from lmstream.engine.model.fp32_math import fp32_math
from lmstream.engine.model.layers import task_head_weights
from lmstream.engine.model.loss import NO_TARGET
from lmstream.engine.model.placement import Placement
from lmstream.engine.model.transfer import PROBE_ROWS, ProbeBatch, match_frequencies, token_weights
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.vocabulary import untrained_tokens
from lmstream.engine.model.weights import freeze_padding_row
from lmstream.engine.model_transform import ModelSetup, ModelTransform, TrainingStart

_TOKENS_COUNTED = 500_000


class FitVocabulary(ModelTransform):
    """Has the head predict the tokens of a new vocabulary as often as the corpus holds them."""

    def choose_weights(self, model: PreTrainedModel, config: Config, start: TrainingStart | None) -> None:
        if not start or not (source := start.task.spec.source_vocab):
            return
        if source.embeddings == "transfer" and model.get_output_embeddings():
            _match_token_frequencies(model, start)


class AddAdapters(ModelTransform):
    """Adds LoRA's adapters, and freezes the rest. A resume loads them from its checkpoint."""

    def choose_weights(self, model: PreTrainedModel, config: Config, start: TrainingStart | None) -> None:
        if not config.lora.rank:
            return
        if not start:
            fully_trained = _fully_trained_under_lora(model, bool(config.model.tokenizer))
            lora.add_adapters(model, config.lora, fully_trained)
            return
        spec = start.task.spec
        checkpoint = start.checkpoint
        fully_trained = _fully_trained_under_lora(model, bool(spec.source_vocab))
        if not checkpoint:
            start.save_base(model, fully_trained)
        needed = [*start.task.objective.template_ids, *(spec.tokenizer.marker_ids if config.data.fim else ())]
        untrained = [] if spec.source_vocab else untrained_tokens(model, needed)
        tokens = lora.trained_tokens(checkpoint) if checkpoint else sorted({*spec.added_tokens, *untrained})
        torch.manual_seed(seed_for(SeedTag.ADAPTERS, config.seed))
        lora.add_adapters(model, config.lora, fully_trained, tokens)
        if checkpoint:
            lora.load_adapters(model, checkpoint)
        if not model.get_input_embeddings().weight.requires_grad:  # a run from before these rows trained
            model.untrained_tokens = spec.tokenizer.pretrained.convert_ids_to_tokens(untrained)


class FreezeLayers(ModelTransform):
    """Leaves trainable what the last stage of unfreezing trains, because that stage must fit in memory."""

    def choose_weights(self, model: PreTrainedModel, config: Config, start: TrainingStart | None) -> None:
        if not config.lora.rank:
            freezing.train_only(model, freezing.trainable_names(None, model, config.unfreeze))


class PlaceWeights(ModelTransform):
    """Copies the weights to the device in their format, such as bf16 or 4 bits."""

    def prepare(self, model: PreTrainedModel, setup: ModelSetup) -> None:
        if setup.device is None:
            use_grouped_products(model)  # as placing does
        else:
            Placement(model, setup.weights, setup.device).place_all()
        freeze_padding_row(model)


class FastLayers(ModelTransform):
    """Takes needless operations out of the layers."""

    def prepare(self, model: PreTrainedModel, setup: ModelSetup) -> None:
        if setup.weights.lora and setup.precision != "fp32":
            lora.skip_input_casts(model)
        if setup.fast:
            fuse_activations(model)


def _match_token_frequencies(model: PreTrainedModel, start: TrainingStart) -> None:
    task = start.task
    device = start.device
    blocks = start.loader.batch_at(Position(), max(1, _TOKENS_COUNTED // task.block_size)).arrays
    tokens = blocks["tokens"]
    shown, targets = task.objective.token_targets(task.objective.augment(rows(blocks, 0, PROBE_ROWS)))
    if "lengths" in blocks:  # leave the padding out
        real = np.arange(tokens.shape[1]) < blocks["lengths"][:, None]
        tokens, targets = tokens[real], np.where(real[:PROBE_ROWS, 1:], targets.astype(int), NO_TARGET)
    given = device.to_tensors({"tokens": tokens, "shown": shown, "targets": targets})
    if 8 * model.num_parameters() < usable_memory(device):
        model.to(device.torch_device)
    probe = ProbeBatch(given["shown"], given["targets"])
    with fp32_math(model):
        match_frequencies(model, given["tokens"], probe, partial(start.on_progress, "fitting the vocabulary"))


def _fully_trained_under_lora(model: PreTrainedModel, has_new_vocabulary: bool) -> set[str]:
    """The names of new weights, of a new vocabulary's embeddings, and of a task's own small head."""
    embeddings = token_weights(model) if has_new_vocabulary else []
    return {*model.new_weights, *embeddings, *task_head_weights(model)}
