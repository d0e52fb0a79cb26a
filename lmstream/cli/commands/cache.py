"""`cache`: shows the shard cache, and clears it."""

from typing import Any

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.data.cache import open_cache
from lmstream.run.describe import table


def cache(settings: dotted.Settings, clear: bool) -> tuple[dict[str, Any], str]:
    """Returns the cache's statistics, both as a dictionary and as a table."""
    shards = open_cache(dotted.build(dotted.PLACEHOLDERS | settings).data)
    freed = shards.clear() if clear else 0
    entries = shards.entries()
    count, size = sum(entry.is_shard for entry in entries), sum(entry.size for entry in entries)
    report = {
        "folder": str(shards.folder),
        "shards": count,
        "bytes": size,
        "limit": shards.limit,
        "freed": freed,
    }
    usage = f"{phrases.count(count, 'shard')}, {phrases.size(size)} of {phrases.size(shards.limit)}"
    return report, table(
        ("folder", str(shards.folder)), ("freed", phrases.size(freed) if clear else None), ("holds", usage)
    )
