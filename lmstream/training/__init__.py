"""The loop, one step, the schedule and the cadences."""
