"""A run's copy on other storage, for machines that vanish."""
