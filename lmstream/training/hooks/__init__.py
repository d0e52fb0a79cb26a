"""The features that the trainer calls between its steps."""
