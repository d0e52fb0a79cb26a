"""The trainer and its parts. Start with `trainer.py`, the loop, and `build.py`, which builds the parts."""
