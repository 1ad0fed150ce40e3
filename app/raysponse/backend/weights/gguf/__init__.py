"""Reads the weights of a GGUF file."""
