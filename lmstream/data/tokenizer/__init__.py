"""Loads, converts and trains tokenizers, and encodes text with them."""
