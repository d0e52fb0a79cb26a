"""Settings: schema, YAML and overrides."""
