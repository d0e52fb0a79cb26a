"""The run directory: lock, journal, status, metrics, TensorBoard and the console."""
