"""Calculates the memory, disk and time of a run from the model's config alone, for any GPU."""
