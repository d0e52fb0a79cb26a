"""Writes and verifies a GGUF file, for llama.cpp and Ollama."""
