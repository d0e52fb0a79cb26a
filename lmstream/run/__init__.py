"""The run directory and its copies. Nothing here imports torch."""
