"""The code of tools/gpu_check and tools/gather_wheels. docs/reference/gpu-check.md describes both."""
