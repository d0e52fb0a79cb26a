"""Learning the replies of conversations."""
