"""Finds a corpus's files, cuts them into pieces, and reads the texts of each piece."""
