"""Finds a corpus's files, reads their bytes, and cuts them into pieces."""
