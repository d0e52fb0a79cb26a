"""Faster and leaner passes on a CPU, from torch's own operations. `kernels.py` switches them on."""
