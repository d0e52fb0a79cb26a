"""The training tasks: how each one turns texts into blocks, and blocks into a loss. Start with task.py."""
