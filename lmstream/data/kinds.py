"""Finds out from its records whether a source holds documents or conversations.

A source is of its task's kind, unless the task finds no text in it and the other kind's reader does.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.checks import WITHOUT_FIELDS
from lmstream.base.config.schema import Config, DataSettings
from lmstream.base.config.sources import (
    CONVERSATIONS,
    DOCUMENTS,
    KIND_OF_TASK,
    Sources,
    sources_of,
    stating_kinds,
)
from lmstream.base.errors import InputError
from lmstream.base.progress import ProgressCallback
from lmstream.data.corpora import Corpora, Corpus
from lmstream.data.counts import Counts
from lmstream.data.files.file_types import format_of
from lmstream.data.files.plan import Piece, Span
from lmstream.data.files.storage import CorpusFile, locate
from lmstream.data.formats.reader import PieceReader
from lmstream.data.portable import prepared_with
from lmstream.data.scan import sampled_pieces
from lmstream.data.texts.conversations import ConversationParser
from lmstream.data.texts.records import PortableSample, ReadOptions, Reason, Record, Text

_SETTINGS = ("data.train", "data.eval")
_HEAD_BYTES = 1 << 14
_FILES_LOOKED_AT = 64  # of each ending, to tell which files of a source hold what
_PATHS_SHOWN = 12


def with_kinds(config: Config, corpora: Corpora, on_progress: ProgressCallback) -> tuple[Config, Corpora]:
    """Gives each corpus its kind. The settings then state each kind that is not the task's."""
    if not (own := KIND_OF_TASK.get(config.task)):
        if any(each.source.kind for each in [*corpora.train, *corpora.eval]):
            cause = f"the kind of a source has no effect on task={config.task}"
            raise InputError(cause, f"leave it out, or set task to {' or '.join(KIND_OF_TASK)}")
        return config, corpora
    train, evaluated = (
        [each.source.kind or _Sampler(each, config, on_progress).kind() for each in listed]
        for listed in (corpora.train, corpora.eval)
    )
    # Settings that no source can be read with are a mistake, which the task's reader will explain.
    names_fields = config.data.text_field != "text" or config.data.template
    if own not in train and (own == CONVERSATIONS or names_fields):
        train = [each.source.kind or own for each in corpora.train]
    return with_given_kinds(config, corpora, {"data.train": train, "data.eval": evaluated})


def with_given_kinds(
    config: Config, corpora: Corpora, kinds: Mapping[str, Sequence[str]]
) -> tuple[Config, Corpora]:
    """`kinds` has those of each source, by setting."""
    given, own = {"data.train": config.data.train, "data.eval": config.data.eval}, KIND_OF_TASK[config.task]
    changes = {key: stating_kinds(given[key], found, own) for key, found in kinds.items() if {*found} - {own}}
    train, evaluated = (
        [replace(x, source=x.source._replace(kind=kind)) for x, kind in zip(listed, kinds[key], strict=False)]
        for key, listed in (("data.train", corpora.train), ("data.eval", corpora.eval))
    )
    stated = dotted.with_changes(config, changes) if changes else config
    return stated, replace(corpora, train=train, eval=evaluated)


def with_kinds_of_run(
    config: Config, corpora: Corpora, stored: Config, on_progress: ProgressCallback
) -> tuple[Config, Corpora]:
    """For a run that has begun, and has the `stored` settings. Only a new plan looks at the records again."""
    if not (own := KIND_OF_TASK.get(config.task)):
        return with_kinds(config, corpora, on_progress)
    train, evaluated = ([x.kind or own for x in sources_of(y)] for y in (stored.data.train, stored.data.eval))
    _check_stated("data.eval", [each.kind for each in sources_of(config.data.eval)], evaluated)
    if corpora.is_stored:
        _check_stated("data.train", [each.source.kind for each in corpora.train], train)
        return with_given_kinds(config, corpora, {"data.train": train, "data.eval": evaluated})
    found = [str(each.source.kind) for each in with_kinds(config, corpora, on_progress)[1].train]
    if CONVERSATIONS in train and CONVERSATIONS not in found and own == DOCUMENTS:
        raise InputError(
            "this run trains a chat model, and data.train would have no conversations left",
            "keep a source of them, or start a new run with this run's model as model.name",
        )
    return with_given_kinds(config, corpora, {"data.train": found, "data.eval": evaluated})


def with_kinds_to_score(config: Config, stored: Config | None, on_progress: ProgressCallback) -> Config:
    """For a command that scores data.eval, or else data.train. `stored` is from the model's run."""
    if config.task not in KIND_OF_TASK:
        return config
    now, before = dotted.settings_of(config), dotted.settings_of(stored) if stored else {}
    same = {key: before[key] for key in _SETTINGS if key in before and _is_same(now[key], before[key])}
    config, setting = dotted.with_changes(config, same), "data.eval" if config.data.eval else "data.train"
    if setting in same:
        return config
    found = Corpus.find_all(setting, config.data.eval or config.data.train, on_progress, data=config.data)
    return with_kinds(config, Corpora([], found) if config.data.eval else Corpora(found, []), on_progress)[0]


def _is_same(given: Sources | None, stored: Sources | None) -> bool:
    """Whether a setting differs from a run's only in that it leaves out kinds."""
    ours, theirs = sources_of(given), sources_of(stored)
    return len(ours) == len(theirs) and all(
        one._replace(kind=one.kind or other.kind) == other for one, other in zip(ours, theirs, strict=True)
    )


def _check_stated(setting: str, stated: Sequence[str | None], stored: Sequence[str]) -> None:
    if any(kind not in (None, before) for kind, before in zip(stated, stored, strict=False)):
        replan = "go on with `lmstream resume --replan`, or " * (setting == "data.train")
        raise InputError(
            f"{setting} gives a source another kind than it has in this run", f"{replan}leave the kind out"
        )


def read_options_for(kind: str, config: Config) -> ReadOptions:
    """How a source of that kind is read."""
    data = config.data
    if kind == DOCUMENTS:
        return ReadOptions(data.text_field, data.split, data.encoding)
    parser = ConversationParser(list_field=messages_field(config.task, data))
    return ReadOptions(encoding=data.encoding, parser=parser)


def messages_field(task: str, data: DataSettings) -> str | None:
    """The field that holds the messages, if it has an unusual name. Only task=chat names one."""
    return data.text_field if task == "chat" and data.text_field != "text" else None


def check_one_kind(
    corpus: Corpus, config: Config, counts: Counts, on_progress: ProgressCallback
) -> str | None:
    """For a source whose files are of both kinds: raises if too much is lost, or else returns a warning."""
    kind = corpus.source.kind
    if not kind or not counts.rejected.keys() & {Reason.NO_TEXT, Reason.MALFORMED}:
        return None
    paths = _Sampler(corpus, config, on_progress).kind_of_each_file(kind)
    others = [path for path, found in paths.items() if found != kind]
    if len(others) in (0, len(paths)):
        return None
    cause = (
        f"{corpus.setting}: {corpus.place} is read as {kind}, but also holds {_other(kind)},"
        f" as in {phrases.one_line(others[0])}"
    )
    remedy = _remedy(corpus, config, paths)
    if counts.bad_share > config.data.max_bad_fraction or not counts.blocks:
        raise InputError(cause, remedy)
    return f"{cause}, which are skipped: {remedy}"


def _remedy(corpus: Corpus, config: Config, kinds: Mapping[str, str]) -> str:
    """The setting that gives each kind of file a source of its own."""
    entries = {kind: _entries_of(kind, corpus, kinds) for kind in (DOCUMENTS, CONVERSATIONS)}
    if max(map(len, entries.values())) > _PATHS_SHOWN:
        entries = {DOCUMENTS: ["documents/"], CONVERSATIONS: ["conversations/"]}
        first = "move each kind into a folder of its own, and "
    else:
        first = ""
    sources = ", ".join(
        f"{{name: {kind}, path: {dotted.shown(own)}, weight: 1}}" for kind, own in entries.items()
    )
    is_training = corpus.setting == "data.train"
    if len(sources_of(config.data.train if is_training else config.data.eval)) > 1:
        return f"{first}replace the source {corpus.source.name} with {sources}"
    length = " and train.steps" * (is_training and not (config.train.steps or config.train.tokens))
    return f"{first}set '{corpus.setting}=[{sources}]'{length}"


def _entries_of(kind: str, corpus: Corpus, kinds: Mapping[str, str]) -> list[str]:
    """Names the files of one kind briefly: by the source's own entries, by their endings, or one by one."""
    entries, left = [], dict(kinds)
    for entry in corpus.source.locations:
        folder = entry.rstrip("/")
        within = [path for path in left if f"{path}/".startswith(f"{folder}/")]
        patterns = {f"{folder}/**/*{ending}": own for ending, own in _by_ending(within).items() if ending}
        for name, paths in ({entry: within} | patterns).items():
            if {left.get(path) for path in paths} == {kind}:
                entries.append(name)
                for path in paths:
                    del left[path]
    return entries + [path for path, found in left.items() if found == kind]


def _by_ending(paths: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(os.path.splitext(path)[1], []).append(path)
    return groups


def _other(kind: str) -> str:
    return CONVERSATIONS if kind == DOCUMENTS else DOCUMENTS


class _Sampler:
    """Reads a little of one corpus, as documents or as conversations."""

    def __init__(self, corpus: Corpus, config: Config, on_progress: ProgressCallback) -> None:
        # A text that is dropped, or is in another language, shows its source's kind as well as any.
        selection = corpus.selection and replace(corpus.selection, languages=None, drop=None)
        self._corpus = replace(corpus, selection=selection)
        self._config = config
        self._on_progress = on_progress

    def kind(self) -> str:
        own, plan = KIND_OF_TASK[self._config.task], self._corpus.plan
        if not len(plan) or self._file_holds(own, plan.piece(0)[0].file):
            return own
        pieces = list(map(plan.piece, sampled_pieces(plan)))
        found = (kind for kind in (own, _other(own)) if self._holds(kind, pieces, plan.piece_bytes))
        return next(found, own)

    def kind_of_each_file(self, usual: str) -> dict[str, str]:
        """By path. Past the first files of an ending, each is taken to be like the one before."""
        files = {locate(self._corpus.root, file.name): file for file in self._corpus.plan.files}
        kinds = dict.fromkeys(files, usual)
        for paths in _by_ending(files).values():
            kind = usual
            for number, path in enumerate(paths):
                if number < _FILES_LOOKED_AT:
                    found = (each for each in (usual, _other(usual)) if self._file_holds(each, files[path]))
                    kind = next(found, usual)
                kinds[path] = kind
        return kinds

    def _file_holds(self, kind: str, file: CorpusFile) -> bool:
        if kind == DOCUMENTS and format_of(file.name).kind in WITHOUT_FIELDS:
            return True
        return self._holds(kind, [(Span(file, 0, min(file.size, _HEAD_BYTES)),)], _HEAD_BYTES)

    def _holds(self, kind: str, pieces: Sequence[Piece], piece_bytes: int) -> bool:
        corpus = self._corpus
        options = corpus.reading(read_options_for(kind, self._config), self._config.data)
        reader = PieceReader(corpus.root, options, piece_bytes, self._on_progress)
        with closing(reader.extractor):
            return any(kind in _kinds_of(reader.records(piece), kind) for piece in pieces)


def _kinds_of(records: Iterable[Record], read_as: str) -> Iterator[str | None]:
    for record in records:
        if isinstance(record, PortableSample):
            yield KIND_OF_TASK.get(str(prepared_with(record, "task")))
        elif isinstance(record, Text) and record.content:
            yield read_as
