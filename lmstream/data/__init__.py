"""Shards, their cache, the order of blocks, and batches."""
