"""Turns records into texts and examples, and chooses among them."""
