"""Scripts for developers: `benchmarks/` measures, `checks/` has long trials, and the rest makes test data."""
