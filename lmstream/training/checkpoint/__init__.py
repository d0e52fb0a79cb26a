"""Saves and restores checkpoints.

In one save, `checkpointer.py` decides whether to save and retries a failure, `contents.py` collects the
tensors and JSON, `writer.py` writes them, and `store.py` adds the manifest and deletes old checkpoints.
"""
