"""Loads, adapts and measures a `transformers` model, and computes its token loss."""
