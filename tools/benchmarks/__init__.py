"""Measurements of speed and memory. Run them from the checkout: python -m tools.benchmarks.NAME."""
