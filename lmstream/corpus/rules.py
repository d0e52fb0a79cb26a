"""Identifies the rules that turn files into blocks, by the code that holds them."""

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

from lmstream.documents.kinds import library_versions

NO_LONGER_READ = "is no longer read"  # what the journal says of a file that new rules leave out

_PACKAGES = ("config", "corpus", "data", "documents", "evaluation", "tasks", "tokenizer")


@cache
def code_digest() -> str:
    """A digest of the source that decides what a block holds. Every cached shard's key includes it."""
    digest = hashlib.sha256()
    for package in _PACKAGES:
        for path in sorted((Path(__file__).parents[1] / package).glob("[!.]*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@cache
def reading_rules() -> str:
    """A digest of that source, and of the versions of the libraries that extract and choose texts."""
    versions = library_versions() | {"py3langid": metadata.version("py3langid")}
    return hashlib.sha256(f"{code_digest()} {versions}".encode()).hexdigest()[:16]
