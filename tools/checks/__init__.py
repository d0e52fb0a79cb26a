"""Trials that are too long for the test suite. Run them from the checkout: python -m tools.checks.NAME."""
