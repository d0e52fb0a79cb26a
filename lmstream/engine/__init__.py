"""A model on its devices: building it, sizing its micro-batch, and its forward and backward passes."""
