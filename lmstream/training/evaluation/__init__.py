"""Evaluation: choosing the evaluation set, scoring a model on it, and generating text samples."""
