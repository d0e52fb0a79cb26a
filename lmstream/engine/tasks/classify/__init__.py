"""Learning a label or a number for each text."""
