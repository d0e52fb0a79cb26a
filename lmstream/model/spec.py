"""All of a model but its weights: its configuration, its tokenizer and their files."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import transformers

from lmstream.corpus.lfs import refuse_pointers
from lmstream.disk import check_mount
from lmstream.errors import InputError
from lmstream.model.load_errors import loading
from lmstream.model.side_files import read_side_files
from lmstream.model.vocabulary import (
    COUNTING_FROM_THE_PAD_ID,
    GENERATION,
    SourceVocab,
    completed_like,
    generation_settings_for,
    settings_for,
    with_settings,
)
from lmstream.run.directory import RunDirectory, is_run
from lmstream.tokenizer import hub
from lmstream.tokenizer.files import LoadedTokenizer
from lmstream.tokenizer.load import NoTokenizerError, load_tokenizer
from lmstream.tokenizer.tokenizer import Tokenizer

ADAPTER_SETTINGS = "adapter_config.json"

_POSITION_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_USUAL_BLOCK_SIZE = 1024


@dataclass(frozen=True)
class ModelSpec:
    name: str  # a hub name or a folder
    config: Any
    tokenizer: Tokenizer
    side_files: dict[str, bytes]  # the files that training leaves as they were
    source_vocab: SourceVocab | None = None  # the vocabulary that the stored weights have, if it is another
    adapter: str | None = None  # a folder of LoRA weights, which go on top of those of `name`
    from_scratch: bool = False
    borrowed_tokenizer: bool = False  # the model has none, so nothing shows whether this one is its own
    left_out: tuple[str, ...] = ()  # files and settings of the base model that are not among `companions`

    @property
    def positions(self) -> int | None:
        """The longest input that the model takes, if it has a limit."""
        limits = (getattr(self.config.get_text_config(), name, None) for name in _POSITION_LIMITS)
        limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
        if limit and self.config.model_type.startswith(COUNTING_FROM_THE_PAD_ID):
            return int(limit - self.config.pad_token_id - 1)
        return limit and limit - 2 * (self.config.model_type == "mpnet")  # which counts from 2, whatever pads

    def block_size(self, wanted: int | None) -> int:
        if wanted is None:
            return min(_USUAL_BLOCK_SIZE, self.positions or _USUAL_BLOCK_SIZE)
        if self.positions and wanted > self.positions:
            raise InputError(
                f"data.block_size is {wanted}, but {self.name} takes at most {self.positions} tokens",
                f"set data.block_size={self.positions} or less",
            )
        return wanted

    def saved_in(self, checkpoint: Path) -> Self:
        """This model as training has left it there."""
        name, adapter = _base_and_adapter(str(checkpoint))
        config = transformers.AutoConfig.from_pretrained(name)
        saved = replace(
            self, name=name, config=config, adapter=adapter, source_vocab=None, from_scratch=False
        )
        return replace(saved, left_out=tuple(read_side_files(name, config)[1]))


def load_model_spec(
    name: str, tokenizer: str | None = None, embeddings: str = "transfer", from_scratch: bool = False
) -> ModelSpec:
    """With another `tokenizer`, `embeddings` says how its tokens start."""
    name, adapter = _base_and_adapter(name)
    config, given = _load_config(name), load_tokenizer(tokenizer) if tokenizer else None
    try:
        own = load_tokenizer(name)
    except NoTokenizerError:
        if not given:
            raise
        own = None
    with loading(f"the files beside the weights of {name}", "restore them, or make them readable"):
        side_files, others = read_side_files(name, config)
    source_vocab, generation_keys = None, _generation_keys(side_files)
    differs = own and given and not given.pretrained.get_vocab().items() <= own.pretrained.get_vocab().items()
    if given and (differs or from_scratch):
        given = completed_like(given, own, config)
        settings = settings_for(config, given.pretrained)
        if own and not from_scratch:
            stored = {key: getattr(config.get_text_config(), key, None) for key in settings}
            source_vocab = SourceVocab(_wrapped(own, name, config), stored, embeddings)
        generation = generation_settings_for(side_files, settings)
        side_files.pop(GENERATION, None)
        config, side_files = with_settings(config, settings), side_files | generation
    chosen = given or own
    assert chosen
    side_files |= chosen.files_beside(config.model_type) if given else chosen.originals or chosen.files
    wrapped = _wrapped(chosen, tokenizer or name, config)
    others += [f"the generation setting {key}" for key in generation_keys - _generation_keys(side_files)]
    if own and own.pretrained.chat_template and not chosen.pretrained.chat_template:
        others.append("chat_template.jinja")
    left_out = tuple(sorted(set(others) - {each.split("/")[0] for each in side_files}))
    return ModelSpec(
        name, config, wrapped, side_files, source_vocab, adapter, from_scratch, not own, left_out
    )


def _base_and_adapter(name: str) -> tuple[str, str | None]:
    folder = Path(name)
    check_mount(folder / "config.json")
    if not (folder / ADAPTER_SETTINGS).is_file() or (folder / "config.json").exists():
        return name, None
    refuse_pointers(folder.glob("adapter_*"))
    # The run's own comes first: the path in the file is stale once the run has been moved.
    if is_run(run := folder.parent.parent) and (base := RunDirectory.at(run).base).is_dir():
        return str(base), name
    with loading(f"the adapter {name}", f"restore its {ADAPTER_SETTINGS}"):
        return str(json.loads((folder / ADAPTER_SETTINGS).read_bytes())["base_model_name_or_path"]), name


def _load_config(name: str) -> Any:
    remedy = "set model.name to a folder with a config.json, or to a hub name such as openai-community/gpt2"
    if os.path.isabs(name) and not os.path.isfile(os.path.join(name, "config.json")):
        cause = "has no config.json" if os.path.isdir(name) else "is not a folder"
        if is_run(Path(name)):
            cause, remedy = "is a run", f"set model.name to {name}/model, or to one of its checkpoints"
        raise InputError(f"cannot load the model: {name} {cause}", remedy)
    hub.download(name, "config.json")
    refuse_pointers([Path(name, "config.json")])
    with loading(
        f"the model {name}", remedy, "a hub name needs the network, and a gated model `hf auth login`"
    ):
        stored, _ = transformers.PreTrainedConfig.get_config_dict(name)
        # As ru_transformers left them, from before a config named its type. `afn` is the first GPT's.
        if "n_ctx" in stored and not stored.keys() & {"model_type", "afn"}:
            return transformers.GPT2Config.from_dict(stored)
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _generation_keys(side_files: dict[str, bytes]) -> set[str]:
    try:
        return {key for key, value in dict(json.loads(side_files[GENERATION])).items() if value is not None}
    except (KeyError, ValueError, TypeError):
        return set()


def _wrapped(loaded: LoadedTokenizer, name: str, config: Any) -> Tokenizer:
    pretrained, configured = loaded.pretrained, getattr(config.get_text_config(), "eos_token_id", None)
    for candidate in (pretrained.eos_token_id, pretrained.sep_token_id, configured):
        if isinstance(candidate, int) and candidate < len(pretrained):
            return Tokenizer(pretrained, candidate)
    raise InputError(
        f"the tokenizer of {name} has no end-of-text token", "name one as eos_token in tokenizer_config.json"
    )
