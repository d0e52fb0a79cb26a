"""The code of tools/gpu_check and tools/gather_wheels. docs/gpu.md describes both."""
