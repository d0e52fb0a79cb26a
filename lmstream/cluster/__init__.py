"""The device that a run trains on, and its precision."""
