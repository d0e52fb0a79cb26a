"""All of a model but its weights: its configuration, its tokenizer and their files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from lmstream import phrases
from lmstream.errors import InputError, LmstreamError
from lmstream.run.directory import is_run
from lmstream.vocab.tokenizer import Tokenizer

_COMPANION_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)
_POSITION_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# Their first position is one past the pad id, so 514 in the config means 512.
_COUNTING_FROM_THE_PAD_ID = ("roberta", "xlm-roberta", "camembert", "data2vec-text", "xmod")
_USUAL_BLOCK_SIZE = 1024


@dataclass(frozen=True)
class Blueprint:
    name: str  # a hub name or a folder
    config: Any
    tokenizer: Tokenizer
    companions: dict[str, bytes]  # the files that training leaves as they were

    @property
    def positions(self) -> int | None:
        """The longest input that the model takes, if it has a limit."""
        limits = (getattr(self.config.get_text_config(), name, None) for name in _POSITION_LIMITS)
        limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
        if limit and self.config.model_type.startswith(_COUNTING_FROM_THE_PAD_ID):
            return int(limit - self.config.pad_token_id - 1)
        return limit

    def block_size(self, wanted: int | None) -> int:
        if wanted is None:
            return min(_USUAL_BLOCK_SIZE, self.positions or _USUAL_BLOCK_SIZE)
        if self.positions and wanted > self.positions:
            raise InputError(
                f"data.block_size is {wanted}, but {self.name} takes at most {self.positions} tokens",
                f"set data.block_size={self.positions} or less",
            )
        return wanted


def load_blueprint(name: str) -> Blueprint:
    remedy = "set model.name to a folder with a config.json, or to a hub name such as openai-community/gpt2"
    if os.path.isabs(name) and not os.path.isfile(os.path.join(name, "config.json")):
        cause = "has no config.json" if os.path.isdir(name) else "is not a folder"
        if is_run(Path(name)):
            cause, remedy = "is a run", f"set model.name to {name}/model, or to one of its checkpoints"
        raise InputError(f"cannot load the model: {name} {cause}", remedy)
    with loading(
        f"the model {name}", remedy, "a hub name needs the network, and a gated model `hf auth login`"
    ):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    with loading(f"the tokenizer of {name}", "put the tokenizer's files beside the model's config.json"):
        pretrained = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # With no tokenizer files, transformers makes an empty tokenizer and says nothing.
        if len(pretrained) <= len(pretrained.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
        tokenizer = Tokenizer(pretrained, _end_id(pretrained, config))
    patterns = [*_COMPANION_FILES, *pretrained.vocab_files_names.values()]
    folder = Path(transformers.utils.cached_file(name, "config.json", local_files_only=True)).parent
    if not os.path.isdir(name):
        # Comes with the weights otherwise, which is too late to be copied.
        transformers.utils.cached_file(
            name,
            "generation_config.json",
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    return Blueprint(
        name, config, tokenizer, {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    )


def quieten_libraries(download_bars: bool) -> None:
    """Their warnings are either checked for here or noise, and their bars would spoil a log."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()
    if download_bars:
        huggingface_hub.utils.enable_progress_bars()  # type: ignore[attr-defined]


@contextmanager
def loading(what: str, *remedies: str, name_is_good: bool = False) -> Iterator[None]:
    """The loaders raise errors of every type for a wrong name or a damaged file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if name_is_good and _is_network_trouble(error):
            raise LmstreamError(
                f"cannot download {what}: {phrases.first_line(error)}", "check the network"
            ) from error
        raise InputError(f"cannot load {what}: {phrases.first_line(error)}", *remedies) from error


def _is_network_trouble(error: BaseException | None) -> bool:
    if error is None:
        return False
    transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # of whichever httpx
    return (
        transport or isinstance(error, ConnectionError | TimeoutError) or _is_network_trouble(error.__cause__)
    )


def _end_id(pretrained: Any, config: Any) -> int:
    configured = getattr(config.get_text_config(), "eos_token_id", None)
    for candidate in (pretrained.eos_token_id, pretrained.sep_token_id, configured):
        if isinstance(candidate, int) and candidate < len(pretrained):
            return candidate
    raise ValueError("it has no end-of-text token; name one as eos_token in tokenizer_config.json")
