"""The settings: their schema, loading them from YAML and overrides, and the checks between them."""
