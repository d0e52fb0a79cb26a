"""Identifies the rules that turn files into blocks, by the code that holds them."""

import hashlib
from functools import cache

from lmstream.base.imports import installed_version, source_digest
from lmstream.data.documents.kinds import library_versions

NO_LONGER_READ = "is no longer read"  # what the journal says of a file that new rules leave out

_PACKAGES = ("base/config", "data", "engine/tasks", "training/evaluation")


@cache
def code_digest() -> str:
    """A digest of the source that decides what a block holds. Every cached shard's key includes it."""
    return source_digest(*_PACKAGES)


@cache
def reading_rules() -> str:
    """A digest of that source, and of the versions of the libraries that extract and choose texts."""
    versions = library_versions() | {"py3langid": installed_version("py3langid")}
    return hashlib.sha256(f"{code_digest()} {versions}".encode()).hexdigest()[:16]
