"""The commands, one file each. `cli/` parses their arguments and prints their results."""
