"""Loads everything about a model except its weights: its config, its tokenizer and its side files."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import transformers

from lmstream.base.disk import check_mount
from lmstream.base.errors import InputError
from lmstream.base.lfs import check_no_lfs_pointers
from lmstream.base.run_directory import RunDirectory, is_run
from lmstream.data.tokenizer import hub
from lmstream.data.tokenizer.files import DEFINITION, LoadedTokenizer
from lmstream.data.tokenizer.fim import missing_markers
from lmstream.data.tokenizer.load import NoTokenizerError, load_tokenizer
from lmstream.data.tokenizer.special import template_tokens, with_added_tokens
from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.engine.model import vocabulary
from lmstream.engine.model.dequantize import without_quantization
from lmstream.engine.model.load_errors import loading
from lmstream.engine.model.positions import (
    as_adapter_needs,
    is_rotary,
    position_limit,
    stretched,
    with_longer_limits,
)
from lmstream.engine.model.side_files import read_side_files
from lmstream.engine.model.vocabulary import GENERATION, SourceVocab, with_settings

ADAPTER_SETTINGS = "adapter_config.json"

_DEFAULT_BLOCK_SIZE = 1024


@dataclass(frozen=True)
class ModelSpec:
    """Describes a model without loading its weights. `open_model` in weights.py builds the model from it."""

    name: str  # a hub name or a folder
    config: transformers.PreTrainedConfig
    tokenizer: Tokenizer
    side_files: dict[str, bytes]  # files saved beside the weights, such as the tokenizer's, by name
    source_vocab: SourceVocab | None = None  # the stored weights' vocabulary, if the tokenizer is new
    adapter: str | None = None  # a folder of LoRA weights, which go on top of those of `name`
    from_scratch: bool = False
    borrowed_tokenizer: bool = False  # the model came without a tokenizer, so this one cannot be checked
    left_out: tuple[str, ...] = ()  # the base model's files and settings that `side_files` lacks
    added_tokens: dict[int, list[int]] = field(default_factory=dict)  # the old ids that spell each new one
    stretched_from: int | None = None  # the limit of `name` itself, if `model.context` has raised it here

    @property
    def positions(self) -> int | None:
        """The longest input that the model takes, if it has a limit."""
        return position_limit(self.config)

    def block_size(self, wanted: int | None) -> int:
        if wanted is None:
            return min(_DEFAULT_BLOCK_SIZE, self.positions or _DEFAULT_BLOCK_SIZE)
        if self.positions and wanted > self.positions:
            stretch = f", or stretch its positions with model.context={wanted}" * is_rotary(self.config)
            raise InputError(
                f"data.block_size is {wanted}, but {self.name} takes at most {self.positions} tokens",
                f"set data.block_size={self.positions} or less{stretch}",
            )
        return wanted

    def with_context(self, context: int | None) -> Self:
        """Returns the spec with its positions stretched to `model.context`, if that is set."""
        if not context:
            return self
        config = stretched(self.config, self.name, context, self.from_scratch)
        files = with_longer_limits(self.side_files, self.positions or 0, context)
        return replace(self, config=config, side_files=files, stretched_from=self.positions)

    def saved_in(self, checkpoint: Path) -> Self:
        """Returns the spec of this model as it was saved in `checkpoint`."""
        name, adapter = base_and_adapter(str(checkpoint))
        config = transformers.AutoConfig.from_pretrained(name)
        left_out = tuple(read_side_files(name, config)[1])
        saved = replace(self, name=name, config=config, adapter=adapter, left_out=left_out)
        return replace(saved, source_vocab=None, from_scratch=False, added_tokens={}, stretched_from=None)


def load_model_spec(
    name: str,
    tokenizer: str | None = None,
    embeddings: str = "transfer",
    from_scratch: bool = False,
    add_tokens: Sequence[str] = (),
    chat_template: str | None = None,
    fim: bool = False,
) -> ModelSpec:
    """Loads a model's spec. With another `tokenizer`, `embeddings` says how to initialize its tokens.

    The vocabulary gains `add_tokens`, any special tokens of `chat_template` that it lacks, and with `fim`
    markers for filling in the middle, unless it has its own.
    """
    name, adapter = base_and_adapter(name)
    config = as_adapter_needs(load_model_config(name), adapter)
    given = load_tokenizer(tokenizer) if tokenizer else None
    try:
        own = load_tokenizer(name)
    except NoTokenizerError:
        if not given:
            raise
        own = None
    with loading(f"the files beside the weights of {name}", "restore them, or make them readable"):
        side_files, others = read_side_files(name, config)
    source, generation_keys = None, _generation_keys(side_files)
    differs = own and given and not given.pretrained.get_vocab().items() <= own.pretrained.get_vocab().items()
    before, added = given or own, {}
    assert before
    special = template_tokens(chat_template, before.pretrained)

    def extend(loaded: LoadedTokenizer) -> LoadedTokenizer:
        markers = missing_markers(loaded.pretrained) if fim else ()
        return with_added_tokens(loaded, add_tokens, [*special, *markers])

    if given and (differs or from_scratch):
        given = extend(vocabulary.complete_tokenizer(given, own, config))
        settings = vocabulary.settings_for(config, given.pretrained)
        if own and not from_scratch:
            stored = {key: getattr(config.get_text_config(), key, None) for key in settings}
            source = SourceVocab(_with_end_id(own, name, config), stored, embeddings)
        generation = vocabulary.generation_settings_for(side_files, settings)
        side_files.pop(GENERATION, None)
        config, side_files = with_settings(config, settings), side_files | generation
    elif (extended := extend(given or _tokenizer_of_adapter(adapter) or before)) is not before:
        given, added = extended, vocabulary.spell_added_tokens(before.pretrained, extended.pretrained)
    chosen = given or own
    assert chosen
    side_files |= given.files_for_model_type(config.model_type) if given else chosen.originals or chosen.files
    wrapped = _with_end_id(chosen, tokenizer or name, config)
    others += [f"the generation setting {key}" for key in generation_keys - _generation_keys(side_files)]
    if own and own.pretrained.chat_template and not chosen.pretrained.chat_template:
        others.append("chat_template.jinja")
    left_out = tuple(sorted(set(others) - {each.split("/")[0] for each in side_files}))
    return ModelSpec(
        name, config, wrapped, side_files, source, adapter, from_scratch, not own, left_out, added
    )


def base_and_adapter(name: str) -> tuple[str, str | None]:
    folder = Path(name)
    check_mount(folder / "config.json")
    if not (folder / ADAPTER_SETTINGS).is_file() or (folder / "config.json").exists():
        return name, None
    check_no_lfs_pointers(folder.glob("adapter_*"))
    # Prefer the run's own base model: the path in the adapter's config is stale if the run has moved.
    if is_run(run := folder.parent.parent) and (base := RunDirectory.at(run).base).is_dir():
        return str(base), name
    with loading(f"the adapter {name}", f"restore its {ADAPTER_SETTINGS}"):
        return str(json.loads((folder / ADAPTER_SETTINGS).read_bytes())["base_model_name_or_path"]), name


def _tokenizer_of_adapter(adapter: str | None) -> LoadedTokenizer | None:
    """An exported adapter has the tokens and the template that it was trained with."""
    return load_tokenizer(adapter) if adapter and Path(adapter, DEFINITION).exists() else None


def load_model_config(name: str) -> transformers.PreTrainedConfig:
    remedy = "set model.name to a folder with a config.json, or to a hub name such as openai-community/gpt2"
    if os.path.isabs(name) and not os.path.isfile(os.path.join(name, "config.json")):
        cause = "has no config.json" if os.path.isdir(name) else "is not a folder"
        if is_run(Path(name)):
            cause, remedy = "is a run", f"set model.name to {name}/model, or to one of its checkpoints"
        raise InputError(f"cannot load the model: {name} {cause}", remedy)
    hub.download(name, "config.json")
    check_no_lfs_pointers([Path(name, "config.json")])
    access = "a hub name needs the network, and a gated model `hf auth login`"
    with loading(f"the model {name}", remedy, access):
        config = without_quantization(read_config(name))
    config.dtype = config.dtype or config.get_text_config().dtype  # Qwen 3.5 names only its text's
    return config


def read_config(name: str) -> transformers.PreTrainedConfig:
    offline = hub.is_up_to_date(name, "config*.json")
    stored, _ = transformers.PreTrainedConfig.get_config_dict(name, local_files_only=offline)
    # ru_transformers saved GPT-2 configs without a model_type. Only the first GPT's have `afn`.
    if "n_ctx" in stored and not stored.keys() & {"model_type", "afn"}:
        return transformers.GPT2Config.from_dict(stored)
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, local_files_only=offline)


def _generation_keys(side_files: dict[str, bytes]) -> set[str]:
    settings = vocabulary.read_generation_settings(side_files) or {}
    return {key for key, value in settings.items() if value is not None}


def _with_end_id(loaded: LoadedTokenizer, name: str, config: transformers.PreTrainedConfig) -> Tokenizer:
    pretrained, configured = loaded.pretrained, getattr(config.get_text_config(), "eos_token_id", None)
    for candidate in (pretrained.eos_token_id, pretrained.sep_token_id, configured):
        if isinstance(candidate, int) and candidate < len(pretrained):
            return Tokenizer(pretrained, candidate)
    raise InputError(
        f"the tokenizer of {name} has no end-of-text token", "name one as eos_token in tokenizer_config.json"
    )
