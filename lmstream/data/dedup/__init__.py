"""Finds exact and near copies in a corpus, for `lmstream dedup`."""
