"""The evaluation set, its scores, and text samples."""
