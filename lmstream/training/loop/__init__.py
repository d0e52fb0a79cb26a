"""The trainer, its state, and the parts of a step."""
