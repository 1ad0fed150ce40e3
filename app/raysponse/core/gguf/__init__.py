"""Reads what a GGUF file says of its model, and describes that as a transformers folder would. It loads no torch."""
