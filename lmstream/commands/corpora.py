"""The corpus that a run began with, and whether the files on disk are still that corpus."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lmstream import atomic, phrases
from lmstream.config.schema import DataSettings
from lmstream.corpus.files import CorpusFile, list_corpus
from lmstream.corpus.plan import Plan, describe_differences
from lmstream.errors import InputError
from lmstream.formats import RUN_FORMAT, read_document, to_json
from lmstream.run.directory import RunDirectory

_NEW_RUN = "start a new run with run=runs/another-name"
_FILES_SAMPLED = 8
_BYTES_SAMPLED = 4096


@dataclass(frozen=True)
class Corpus:
    name: str  # for messages
    root: Path
    plan: Plan
    left_out: Sequence[str] = ()

    @classmethod
    def find(cls, setting: str, entries: str | Sequence[str]) -> Self:
        listing = list_corpus(setting, entries)
        name = entries if isinstance(entries, str) else ", ".join(phrases.first_few(entries, 3))
        return cls(name, listing.root, Plan(listing.files), listing.left_out)

    def describe(self) -> str:
        return f"{self.name}: {phrases.count(len(self.plan.files), 'file')}, {phrases.size(self.plan.size)}"

    def warnings(self) -> list[str]:
        if not self.left_out:
            return []
        names = ", ".join(phrases.first_few(self.left_out))
        return [f"{phrases.count(len(self.left_out), 'file')} of no known format left out: {names}"]

    def shares_files_with(self, other: Self) -> bool:
        paths = {os.path.join(other.root, file.name) for file in other.plan.files}
        return any(os.path.join(self.root, file.name) in paths for file in self.plan.files)


@dataclass(frozen=True)
class Corpora:
    train: Corpus
    eval: Corpus | None  # a run needs it only to draw its evaluation set

    @classmethod
    def find(cls, data: DataSettings) -> Self:
        return cls(
            Corpus.find("data.train", data.train), Corpus.find("data.eval", data.eval) if data.eval else None
        )

    def store(self, run: RunDirectory, tokenizer: str) -> None:
        plans = {"data.train": _stored(self.train), "data.eval": self.eval and _stored(self.eval)}
        atomic.write_file(run.plan, to_json({"format": RUN_FORMAT, "tokenizer": tokenizer, **plans}) + "\n")

    @classmethod
    def reopen(
        cls, run: RunDirectory, before: DataSettings, now: DataSettings, sampling: bool = False
    ) -> Self:
        """The run's own plan, over the files as they lie now. Raises if they are another corpus."""
        stored = read_document(run.plan, RUN_FORMAT)
        if now.eval != before.eval:
            if not (now.eval and before.eval):
                raise InputError("data.eval cannot be added to a run or taken from it", _NEW_RUN)
            _reopen("data.eval", stored, now.eval, sampling=True)
        return cls(
            _reopen("data.train", stored, now.train, sampling=sampling or now.train != before.train), None
        )


def check_tokenizer(run: RunDirectory, fingerprint: str) -> None:
    if read_document(run.plan, RUN_FORMAT)["tokenizer"] != fingerprint:
        raise InputError(
            f"the tokenizer no longer gives the ids that it gave when {run.path} began",
            f"restore the model's files and the versions of transformers and tokenizers, or {_NEW_RUN}",
        )


def _stored(corpus: Corpus) -> dict[str, Any]:
    return {
        "piece_bytes": corpus.plan.piece_bytes,
        "window_pieces": corpus.plan.window_pieces,
        "sample": _sample(corpus),
        "files": [[file.name, file.size] for file in corpus.plan.files],
    }


def _reopen(setting: str, document: dict[str, Any], entries: str | Sequence[str], sampling: bool) -> Corpus:
    stored, found = document[setting], Corpus.find(setting, entries)
    files = [CorpusFile(*file) for file in stored["files"]]
    differences = describe_differences(files, found.plan.files)
    if sampling and not differences and _sample(found) != stored["sample"]:
        differences = ["the files have the same names and sizes, but other content"]
    if differences:
        raise InputError(
            f"{setting}: {found.name} is not the corpus that this run began with",
            *phrases.first_few(differences),
            f"put the files back as they were, or {_NEW_RUN}",
        )
    return Corpus(
        found.name, found.root, Plan(files, stored["piece_bytes"], stored["window_pieces"]), found.left_out
    )


def _sample(corpus: Corpus) -> str:
    """A digest of a few bytes, to tell a moved corpus from another of the same shape."""
    digest, files = hashlib.sha256(), corpus.plan.files
    for file in files[:: -(-len(files) // _FILES_SAMPLED)]:
        with (corpus.root / file.name).open("rb") as stream:
            for offset in (0, file.size // 2):
                digest.update(os.pread(stream.fileno(), _BYTES_SAMPLED, offset))
    return digest.hexdigest()
