"""Sends a run's metrics to Weights & Biases or MLflow, from a process of its own."""
