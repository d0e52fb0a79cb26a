"""Decides which of several copies is kept, as `dedup --keep` says."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lmstream.base.config.conditions import is_excluded
from lmstream.base.errors import InputError
from lmstream.data.corpora import Corpus
from lmstream.data.dedup.hashing import SIZE, SPAN, Unit
from lmstream.data.files.storage import CorpusFile, is_remote, locate
from lmstream.data.texts.drop_file import leading_folders

PRIORITY_BITS = 27
_WORDS = ("first", "last", "newest", "oldest", "longest")
_REMEDY = f"give one of {', '.join(_WORDS)}, or a pattern like those of data.exclude"


class Preference:
    """Gives each text a priority. The lowest is kept, and among equals the first or the last."""

    def __init__(self, keep: str, corpora: Sequence[Corpus]) -> None:
        self._keep = keep
        self.prefers_later = keep in ("last", "newest")  # what is appended to a file is newer
        self.has_priorities = keep not in ("first", "last")
        files = ((corpus.root, file) for corpus in corpora for file in corpus.plan.files)
        if keep in ("newest", "oldest"):
            self._times = np.unique([self._time(root, file) for root, file in files])
        elif keep not in _WORDS and not any(self._matches(root, file) for root, file in files):
            raise InputError(f"--keep: no file of data.train matches {keep}", _REMEDY)

    def priorities(self, unit: Unit) -> NDArray[np.int64]:
        if self._keep == "longest":
            most = (1 << PRIORITY_BITS) - 1
            return np.asarray(most - unit.row(SIZE).astype(np.int64).clip(max=most))
        root = unit.source.root
        if self._keep in _WORDS:
            by_span = np.searchsorted(self._times, [self._time(root, span.file) for span in unit.spans])
        else:
            by_span = np.array([not self._matches(root, span.file) for span in unit.spans], np.int64)
        return np.asarray(by_span[unit.row(SPAN)])

    def _time(self, root: str, file: CorpusFile) -> int:
        if is_remote(locate(root, file.name)):
            raise InputError(f"--keep {self._keep} needs local files, whose dates are known", _REMEDY)
        return -int(file.version) if self._keep == "newest" else int(file.version)

    def _matches(self, root: str, file: CorpusFile) -> bool:
        return any(is_excluded(folders + file.name, [self._keep]) for folders in leading_folders(root))
