"""Takes the source code from what the search of a folder has found, and records what it leaves out."""

import os
import stat
from functools import partial
from pathlib import Path

from lmstream.data.files.folder_scan import scan_folder
from lmstream.data.files.left_out import HIDDEN, STRAY_CODE, UNKNOWN
from lmstream.data.files.search import EntryMatch, FileSearch, FoundFile
from lmstream.data.files.source_names import RULE_FILES, is_source_file
from lmstream.data.files.source_trees import MAX_RULE_BYTES, FolderRules, SourceTrees
from lmstream.data.files.storage import CorpusFile, StoredFile, is_remote


def take_source_code(match: EntryMatch, search: FileSearch) -> tuple[list[FoundFile], EntryMatch]:
    """Returns the files to read from the folders of source code, and the match without those folders."""
    start = f"{match.folder.rstrip('/')}/"
    for_code = {found.location[len(start) :]: found for found in match.for_code}
    code = {name: found for name, found in for_code.items() if is_source_file(name)}
    if not code or (len(code) == 1 and start.startswith("hf://datasets/")):  # its loading script
        return [], match
    files = {found.location[len(start) :]: found for found in match.files} | code
    unknown = search.left_out[UNKNOWN]
    sizes = {name: size for name, size in _within(start, unknown).items() if not is_source_file(name)}
    sizes |= {name: found.size for name, found in files.items()}
    hidden = (for_code.keys() - code.keys()) | _within(start, search.left_out.get(HIDDEN, {})).keys()

    def read(name: str) -> bytes:
        found = for_code.get(name)
        if not found or stat.S_ISDIR(found.mode):
            return b""
        file = CorpusFile(name, found.size, found.version, found.pinned)
        return StoredFile(match.folder, file, search.on_progress).read_at(0, MAX_RULE_BYTES)

    trees = SourceTrees(
        sizes, hidden, read, partial(_inherited_rules, match.folder, search), search.may_be_empty
    )
    taken, others = [], []
    for name, size in sizes.items():
        if name in trees:
            reason = trees.reason_for(name)
        elif name in code:
            reason = STRAY_CODE
        else:
            others += [files[name]] if name in files else []
            continue
        unknown.pop(start + name, None)
        if reason:
            search.leave_out(start + name, reason, size)
        elif name in files:
            taken.append(files[name])
    return taken, match._replace(files=others)


def _within(start: str, sizes: dict[str, int]) -> dict[str, int]:
    return {location[len(start) :]: size for location, size in sizes.items() if location.startswith(start)}


def _inherited_rules(folder: str, search: FileSearch) -> FolderRules:
    """The rules that a local folder has from the checkout around it."""
    rules, real = FolderRules(), Path(os.path.realpath(folder))
    parents = () if is_remote(folder) else real.parents
    if not (above := next((each for each in parents if os.path.exists(each / ".git")), None)):
        return rules
    for name in real.relative_to(above).parts:
        if search.digests is not None and os.access(above, os.R_OK):
            search.digests.setdefault(str(above), scan_folder(str(above), lambda entries: None).digest())
        ignore, attributes = (_content(above / each) for each in RULE_FILES)
        rules = rules.with_files(ignore, attributes).within(name)
        above /= name
    return rules.for_named_folder()


def _content(path: Path) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(MAX_RULE_BYTES)
