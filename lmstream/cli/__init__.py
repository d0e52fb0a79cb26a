"""The command line. `app.py` parses the arguments, calls a function in `commands/` and prints its result."""
