"""The data pipeline: tokenizes pieces into shards, caches them, orders their blocks and forms batches."""
