"""Benchmarks and checks. Run them from the checkout: python -m tools.NAME."""
