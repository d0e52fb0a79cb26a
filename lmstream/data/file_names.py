"""Names a file of a mix so that data.drop can tell which source it is in."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from lmstream.data.files.storage import locate
from lmstream.data.texts.drop_file import with_archives

FileNamer = Callable[[str, str], str]  # takes a source's root, and a file or member of it


def file_namer(sources: Sequence[tuple[str, Callable[[str], bool]]]) -> FileNamer:
    """Takes each source's root, and whether it has a file. A name that two roots have gets its whole path."""

    @lru_cache(1024)
    def name(root: str, file: str) -> str:
        others = (has_file for own, has_file in sources if own != root)
        is_shared = any(has_file(each) for has_file in others for each in with_archives(file))
        return locate(root, file) if is_shared else file

    return name
