"""Parses a command line, calls the command, and prints its result."""
