"""From files to pieces to texts."""
