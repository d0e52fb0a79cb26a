"""Turns a `train` or `resume` command into a running trainer: lock, settings, processes and mirror."""
