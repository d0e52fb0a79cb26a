"""Loads a tokenizer from a hub name, a folder, a tokenizer.json or a .model file."""

import codecs
import os
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from lmstream.base import phrases
from lmstream.base.config.values import RU_TRANSFORMERS
from lmstream.base.disk import mount_errors_explained
from lmstream.base.errors import InputError
from lmstream.base.lfs import check_no_lfs_pointers, is_pointer
from lmstream.base.retries import is_outage
from lmstream.data.tokenizer import hub, ru_transformers
from lmstream.data.tokenizer.files import DEFINITION, SETTINGS, LoadedTokenizer, is_generic
from lmstream.data.tokenizer.run_class import class_of_run, model_type_of
from lmstream.data.tokenizer.sentence_piece import SentencePiece
from lmstream.data.tokenizer.special import guess_roles
from lmstream.data.tokenizer.youtokentome import YouTokenToMe, is_youtokentome

_ALWAYS_READ = (DEFINITION, SETTINGS, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_SIDE_FILES = (*_ALWAYS_READ, "chat_template.json", "additional_chat_templates/*.jinja")
_VOCABULARIES = (DEFINITION, "vocab.json", "vocab.txt", "tekken.json")
_MODEL_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_WITHOUT_DEFINITION = ("vocab.json", "merges.txt", "vocab.txt", *_MODEL_FILES)
# Between them, these match the files that the many tokenizer classes ask for.
_MAY_BE_READ = (*_SIDE_FILES, *_VOCABULARIES, "*vocab*", "tokenizer*", "*.model", "*.spm", "*.txt", "*.codes")
_LARGEST_FILE = 200 * 10**6
_ACCEPTED_FORMS = (
    "give a hub name, a folder, a tokenizer.json, or a SentencePiece or YouTokenToMe .model file"
)


class NoTokenizerError(InputError):
    """A folder or a hub model has no tokenizer files at all."""


def load_tokenizer(name: str) -> LoadedTokenizer:
    if name.startswith(RU_TRANSFORMERS):
        return _from_ru_transformers(name.removeprefix(RU_TRANSFORMERS))
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return _from_folder(path)
    if os.path.exists(path) or path.suffix in (".json", ".model") or name.startswith(("/", ".", "~")):
        return _from_file(path)
    loaded = _from_repository(name)
    # transformers takes the generic class for some models by their hub name, which a saved copy lacks.
    return _for_saving(loaded, name) if loaded.originals and is_generic(loaded.pretrained) else loaded


def load_as_configured(folder: str) -> LoadedTokenizer:
    """Loads a folder as the class that its config.json selects, even if it is a run's checkpoint."""
    return _from_repository(folder)


def _from_folder(folder: Path) -> LoadedTokenizer:
    """A run's checkpoint loads as the class that the run began with, whichever its config.json selects."""
    loaded = load_as_configured(str(folder))
    first_class = class_of_run(folder, loaded)
    if first_class in (None, type(loaded.pretrained)):
        return loaded
    return _for_saving(_from_repository(str(folder), first_class), str(folder))


def _for_saving(loaded: LoadedTokenizer, model: str) -> LoadedTokenizer:
    """Keeps only files that load as this tokenizer beside a copy of the model's config.json."""
    if not (model_type := model_type_of(model)):
        return loaded
    files = loaded.files_for_model_type(model_type)
    return loaded if files == loaded.originals else LoadedTokenizer(loaded.pretrained, files)


def _from_ru_transformers(path: str) -> LoadedTokenizer:
    """Loads a .model file, or a folder's encoder.model, with the conventions of ru_transformers."""
    file = Path(os.path.expanduser(path))
    if os.path.isdir(file):
        if (file / DEFINITION).exists() and not (file / ru_transformers.FILE_NAME).exists():
            return load_tokenizer(path)  # converted already, as in a checkpoint
        file /= ru_transformers.FILE_NAME
    return _from_file(file, as_ru_transformers=True)


def _from_repository(name: str, loader: Any = transformers.AutoTokenizer) -> LoadedTokenizer:
    failure: Exception = ValueError("it has no vocabulary")
    offline = hub.is_cached(name, DEFINITION) and hub.is_up_to_date(name, *_MAY_BE_READ)
    hub.download_side_files(name, "config.json", *_ALWAYS_READ)
    if not hub.is_cached(name, DEFINITION):
        hub.download_side_files(name, *_WITHOUT_DEFINITION)
    if folder := hub.folder_of(name):  # transformers would read a git-lfs pointer as a tiny vocabulary
        read = _ALWAYS_READ if (folder / DEFINITION).exists() else (*_ALWAYS_READ, *_WITHOUT_DEFINITION)
        check_no_lfs_pointers(folder / each for each in read)
    try:
        pretrained = loader.from_pretrained(name, trust_remote_code=False, local_files_only=offline)
        # With no tokenizer files, transformers makes an empty tokenizer and says nothing.
        if len(pretrained.get_vocab().keys() - pretrained.get_added_vocab().keys()) > 1:
            return _with_source_files(name, pretrained)
    except Exception as error:  # a wrong name or a damaged file can raise any type
        if is_outage(error):
            raise hub.download_error(f"the tokenizer {name}", error) from error
        failure = error
    cause = f"cannot load the tokenizer {name}: {phrases.first_line(failure)}"
    if vocabulary := _find(name, *_VOCABULARIES):
        check_no_lfs_pointers(path for each in ("*.model", "*.json") for path in vocabulary.parent.glob(each))
        raise InputError(cause, "restore its files, or name its tokenizer.json itself") from failure
    if file := _find(name, ru_transformers.FILE_NAME, *_MODEL_FILES):
        return _from_file(file)
    if os.path.isdir(name) or _find(name, "config.json"):
        remedy = "put a tokenizer.json there, or set model.tokenizer to a tokenizer"
        raise NoTokenizerError(f"{name} has no tokenizer files", remedy) from failure
    hint = "a hub name needs the network, and a gated model `hf auth login`"
    raise InputError(cause, _ACCEPTED_FORMS, hint) from failure


def _with_source_files(name: str, pretrained: Any) -> LoadedTokenizer:
    vocabularies = list(pretrained.vocab_files_names.values())
    any_file = _find(name, SETTINGS, DEFINITION, *vocabularies, "config.json", downloaded=True)
    assert any_file, "it was loaded from one of them"
    folder = any_file.parent
    paths = sorted({path for pattern in (*_SIDE_FILES, *vocabularies) for path in folder.glob(pattern)})
    found = {str(path.relative_to(folder)): path.read_bytes() for path in paths if not is_pointer(path)}
    if SETTINGS not in found and DEFINITION in found and not (folder / "config.json").exists():
        return _from_file(folder / DEFINITION)  # no other file names its special tokens
    return LoadedTokenizer.from_found(pretrained, found)


def _find(repository: str, *names: str, downloaded: bool = False) -> Path | None:
    for name in names:
        if not downloaded:
            hub.download(repository, name)
        try:
            if found := transformers.utils.cached_file(repository, name, local_files_only=downloaded):
                return Path(found)
        except (OSError, ValueError):
            continue
    return None


def _from_file(path: Path, as_ru_transformers: bool = False) -> LoadedTokenizer:
    as_ru_transformers |= path.name == ru_transformers.FILE_NAME
    try:
        with mount_errors_explained(path), path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read the tokenizer {path}: {error.strerror}", _ACCEPTED_FORMS) from None
    check_no_lfs_pointers([path])
    try:
        if not content or len(content) > _LARGEST_FILE:
            raise ValueError("it is too large to be one" if content else "it is empty")
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            content = content.decode("utf-16").encode()
        content = content.removeprefix(codecs.BOM_UTF8)
        if content.lstrip().startswith(b"{"):
            return _from_json(content)
        model = YouTokenToMe.parse(content) if is_youtokentome(content) else SentencePiece(content)
        backend = model.build(as_ru_transformers or model.has_line_break_token)
    except ValueError as error:
        raise InputError(f"cannot load the tokenizer {path}: {error}", _ACCEPTED_FORMS) from None
    # SentencePiece and YouTokenToMe both treat a special token's name in a text as ordinary text.
    settings = model.roles | {"split_special_tokens": True}
    return LoadedTokenizer.from_definition(backend.to_str().encode(), settings)


def _from_json(content: bytes) -> LoadedTokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(content.decode())
    except Exception as error:  # the library has no narrower type
        raise ValueError(f"it is not a whole tokenizer.json ({phrases.first_line(error)})") from None
    if not backend.get_vocab_size(with_added_tokens=False):
        raise ValueError("it has no vocabulary")
    return LoadedTokenizer.from_definition(content, guess_roles(backend.get_vocab()))
