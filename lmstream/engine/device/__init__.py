"""Chooses one process's device and precision, and describes the device's memory and speed."""
