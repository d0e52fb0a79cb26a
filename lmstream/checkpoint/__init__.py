"""Writing, verifying, rotating and restoring checkpoints."""
