"""Watches a corpus whose files arrive, grow and move."""
