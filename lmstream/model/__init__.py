"""Loading, checking and measuring a model."""
