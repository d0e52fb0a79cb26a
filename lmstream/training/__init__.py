"""The training loop, and a run's life from its launch to its export."""
