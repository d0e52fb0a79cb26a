"""Finds the folders that are read as source code, and says which of their files are left out.

It goes by names and sizes, and opens only .gitignore and .gitattributes. Outside those folders no rule of
git's holds, as data is nearly always ignored.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lmstream.data.files import source_names
from lmstream.data.files.file_types import known_format
from lmstream.data.files.git_patterns import GitPatterns
from lmstream.data.files.left_out import (
    BESIDE_CODE,
    GENERATED,
    IGNORED,
    MINIFIED,
    SECRETS,
    UNKNOWN,
    VENDORED,
)
from lmstream.data.files.source_names import RULE_FILES, ending_of, is_source_file

MAX_RULE_BYTES = 1 << 18  # that are read of a .gitignore or .gitattributes

_READ_AS_THEY_ARE = ("plain", "pdf", "docx", "epub", "fb2")
_DATASET_KINDS = ("jsonl", "csv", "tsv", "parquet", "arrow", "warc", "portable")
_DATASET_PATH = re.compile(r"(^|/)(data(sets?)?|corpus|corpora|train(ing)?)[/._-]", re.IGNORECASE)
# Whatever such a folder of a project holds, it is not what someone keeps the project for.
_INCIDENTAL_PATH = re.compile(
    r"(^|/)_*(tests?|specs?|fixtures?|test_?data|examples?|templates?|static|public|assets|locales?"
    r"|build|dist|target|coverage|logs?)_*/",
    re.IGNORECASE,
)
_IN_CHECKOUT = re.compile(rf"((?:[^/]+/)*?)(?:{'|'.join(map(re.escape, source_names.CHECKOUT_SIGNS))})(/|$)")
_ANY_NAME = "\0"  # only a pattern for all names matches it
_MANY_FILES = 20  # of code; fewer may be the scripts that made a corpus
_LEAST_FOLLOWED = 3  # files of code; an inbox may for a while hold only the script that fills it
_LARGEST_PROGRAM = 1 << 20  # bytes; a larger file is no sign of code, as `.ts` is video too, and `.pl` Polish
_MOST_TEXT_PER_CODE = 10  # bytes; with more, the scripts are strays
_LARGEST_RESOURCE = 0.01  # of the code's bytes; a larger dataset may be what the folder was named for


@dataclass(frozen=True)
class FolderRules:
    """What holds for the entries of one folder of source code."""

    ignored: GitPatterns = field(default_factory=GitPatterns)
    vendored: GitPatterns = field(default_factory=GitPatterns)
    generated: GitPatterns = field(default_factory=GitPatterns)
    reason: str | None = None  # for leaving out the folder as a whole
    is_ignored: bool = False

    def with_files(self, ignore: bytes, attributes: bytes) -> "FolderRules":
        if not (ignore or attributes):
            return self
        return FolderRules(
            self.ignored.with_ignore_file(ignore),
            self.vendored.with_attribute(attributes, "linguist-vendored"),
            self.generated.with_attribute(attributes, "linguist-generated"),
            self.reason,
            self.is_ignored,
        )

    def within(self, folder: str, is_environment: bool = False) -> "FolderRules":
        reason = self.reason
        if is_environment or source_names.VENDORED_FOLDER.fullmatch(folder):
            reason = reason or VENDORED
        elif source_names.GENERATED_FOLDER.fullmatch(folder):
            reason = reason or GENERATED
        if self.is_ignored or self.ignored.value_of(folder, is_folder=True):
            return FolderRules(reason=reason, is_ignored=True)
        return FolderRules(
            self.ignored.within(folder), self.vendored.within(folder), self.generated.within(folder), reason
        )

    def for_named_folder(self) -> "FolderRules":
        """Without the rules that leave out the whole folder, as whoever names it wants it read."""

        def unless_total(patterns: GitPatterns) -> GitPatterns:
            return GitPatterns() if patterns.value_of(_ANY_NAME) else patterns

        return FolderRules(
            unless_total(self.ignored), unless_total(self.vendored), unless_total(self.generated)
        )

    def reason_for(self, file: str) -> str | None:
        """A false attribute overrules what the names say."""
        lower = file.lower()
        vendored = self.vendored.value_of(file)
        if vendored or (vendored is None and self.reason == VENDORED):
            return VENDORED
        generated = self.generated.value_of(file)
        if generated is None:
            generated = self.reason == GENERATED or bool(source_names.GENERATED_FILE.fullmatch(lower))
        if generated:
            return GENERATED
        if self.is_ignored or self.ignored.value_of(file):
            return IGNORED
        if source_names.SECRET_FILE.fullmatch(lower):
            return SECRETS
        if source_names.MINIFIED_FILE.fullmatch(lower):
            return MINIFIED
        if is_source_file(file):
            return None
        if not (fmt := known_format(file)):
            return UNKNOWN
        return None if fmt.kind in _READ_AS_THEY_ARE else BESIDE_CODE


@dataclass
class _Amount:
    files: int = 0
    size: int = 0

    def add(self, size: int) -> None:
        self.files += 1
        self.size += size


@dataclass
class _Balance:
    """Weighs a folder's code against the text that it would join, and the data that it would put out."""

    code: _Amount = field(default_factory=_Amount)
    text: _Amount = field(default_factory=_Amount)
    data: _Amount = field(default_factory=_Amount)
    datasets: _Amount = field(default_factory=_Amount)  # the text and data that look like a corpus

    def add_other(self, path: str, size: int, is_read: bool) -> None:
        if is_read:
            self.text.add(size)
        if not (fmt := known_format(path)) or _INCIDENTAL_PATH.search(path):
            return
        if not is_read:
            self.data.add(size)
        # A dataset in .txt files would be read among the code, but with its test split.
        may_be_dataset = not is_read or ending_of(path) == "txt"
        if fmt.kind in _DATASET_KINDS or (may_be_dataset and _DATASET_PATH.search(path)):
            self.datasets.add(size)

    @property
    def is_mainly_code(self) -> bool:
        code, text, data, datasets = self.code, self.text, self.data, self.datasets
        most_text = _MOST_TEXT_PER_CODE * code.size
        if data.size >= code.size or text.size >= most_text:
            return False
        if code.files >= _MANY_FILES:
            return datasets.size < _LARGEST_RESOURCE * code.size
        if datasets.files or data.files >= code.files:
            return False
        return text.size < code.size or (code.files > 1 and 4 * code.files >= text.files)


class _Folder(NamedTuple):
    tree: str  # the folder that its rules begin at
    path: str


class SourceTrees:
    """The source code in one folder or archive. Paths are relative to that, and a folder's ends in a slash.

    `sizes` has the visible files, and `hidden` the others. `read` gives the content of one of `RULE_FILES`.
    `inherited` gives the rules of the folders above.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        hidden: Collection[str],
        read: Callable[[str], bytes],
        inherited: Callable[[], FolderRules] = FolderRules,
        is_followed: bool = False,
    ) -> None:
        self._sizes = sizes
        self._names = sorted(sizes)
        self._hidden = hidden
        self._read = read
        self._inherited = inherited
        self._is_followed = is_followed
        self._rules: dict[_Folder, FolderRules] = {}
        self._reasons: dict[str, str | None] = {}  # of the files of the trees
        self._trees: dict[str, str] = {}  # by the path of a tree, or of a part of one
        self._checkouts = {match[1] for name in hidden if (match := _IN_CHECKOUT.match(name))}
        signs = (name for name in sizes if name.rpartition("/")[2] in source_names.PROJECT_SIGNS)
        projects = self._checkouts.union(map(_folder_of, signs))
        self._projects = sorted(path for path in projects if not self._is_vendored(path))
        self._find("")

    def __contains__(self, name: str) -> bool:
        return name in self._reasons or self._tree_of(name) is not None

    def reason_for(self, name: str) -> str | None:
        """Why a file of a tree is left out. None if it is read."""
        if name in self._reasons:
            return self._reasons[name]
        return self._reason(self._tree_of(name) or "", name)

    def _tree_of(self, name: str) -> str | None:
        while name not in self._trees and name:
            name = _folder_of(name)
        return self._trees.get(name)

    def _find(self, folder: str) -> None:
        names, projects = _under(self._names, folder), _under(self._projects, folder)
        is_project = folder in projects[:1]
        programs = set(map(ending_of, names))
        if not is_project and not programs.isdisjoint(("html", "htm")):
            programs &= source_names.PROGRAM_ENDINGS  # the scripts of a web site
        programs &= source_names.PROGRAM_ENDINGS | source_names.WEB_ENDINGS
        least_files = _LEAST_FOLLOWED if self._is_followed and not is_project else 1
        if (reasons := self._reasons_if_code(folder, names, programs, least_files)) is None:
            last = None
            for project in projects[is_project:]:
                if last is None or not project.startswith(last):
                    self._find(last := project)
        elif is_project or not projects:
            self._trees[folder] = folder
            self._reasons |= reasons
        else:  # what lies beside the projects, and has no code, is a corpus of its own
            parts = {_entry_of(path, folder) for path in (*projects, *filter(is_source_file, names))}
            self._trees |= dict.fromkeys(parts, folder)
            self._reasons |= {name: why for name, why in reasons.items() if _entry_of(name, folder) in parts}

    def _reasons_if_code(
        self, folder: str, names: list[str], programs: set[str], least_files: int
    ) -> dict[str, str | None] | None:
        """What becomes of each file, if the folder is mainly code. `programs` are the endings that count."""
        balance = _Balance()
        reasons = {name: self._reason(folder, name) for name in names if ending_of(name) in programs}
        for name in (name for name, reason in reasons.items() if reason is None):
            if (size := self._sizes[name]) <= _LARGEST_PROGRAM:
                balance.code.add(size)
        if balance.code.files < least_files:
            return None
        for name in (name for name in names if name not in reasons):
            if not balance.is_mainly_code:  # so that one script costs a large corpus little
                return None
            reason = reasons[name] = self._reason(folder, name)
            if reason in (None, IGNORED, BESIDE_CODE) and not is_source_file(name):
                balance.add_other(name[len(folder) :], self._sizes[name], is_read=reason is None)
        return reasons if balance.is_mainly_code else None

    def _reason(self, tree: str, name: str) -> str | None:
        folder = _folder_of(name)
        return self._rules_in(_Folder(tree, folder)).reason_for(name[len(folder) :])

    def _rules_in(self, folder: _Folder) -> FolderRules:
        unknown = []
        while folder not in self._rules:  # no recursion, as an archive's paths may be of any depth
            unknown.append(folder)
            if folder.path == folder.tree:
                break
            folder = _Folder(folder.tree, _folder_of(folder.path))
        for folder in reversed(unknown):
            self._rules[folder] = self._new_rules(*folder)
        return self._rules[folder]

    def _new_rules(self, tree: str, path: str) -> FolderRules:
        if path == tree:
            rules = FolderRules() if path or path in self._checkouts else self._inherited()
        else:
            parent = _folder_of(path)
            rules = self._rules[_Folder(tree, parent)].within(path[len(parent) : -1], self._has_venv(path))
        if rules.is_ignored:
            return rules
        if path in self._checkouts:  # a .gitignore has no say in another checkout
            rules = FolderRules(vendored=rules.vendored, generated=rules.generated, reason=rules.reason)
        ignore, attributes = (path + name for name in RULE_FILES)
        return rules.with_files(self._content(ignore), self._content(attributes))

    def _content(self, name: str) -> bytes:
        return self._read(name) if name in self._hidden else b""

    def _has_venv(self, folder: str) -> bool:
        return folder + source_names.VIRTUAL_ENVIRONMENT_SIGN in self._sizes

    def _is_vendored(self, folder: str) -> bool:
        names = folder.split("/")
        return any(map(source_names.VENDORED_FOLDER.fullmatch, names)) or any(
            map(self._has_venv, _folders_down_to(folder))
        )


def _folder_of(path: str) -> str:
    return path[: path.rfind("/", 0, -1) + 1]


def _folders_down_to(folder: str) -> Iterator[str]:
    return (folder[: slash.end()] for slash in re.finditer("/", folder))


def _entry_of(path: str, folder: str) -> str:
    """The file or folder directly in `folder` that a path begins with."""
    return path[: path.find("/", len(folder)) + 1] or path


def _under(paths: list[str], folder: str) -> list[str]:
    """`paths` are sorted, and 0 is the character after the slash."""
    return paths[bisect_left(paths, folder) : bisect_left(paths, f"{folder[:-1]}0")] if folder else paths
