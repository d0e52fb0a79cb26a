"""Asks a model questions: whether its replies end, and whether they hold the reference answers."""
