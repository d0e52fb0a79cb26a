"""Reads the records of a piece, with one module for each file format."""
