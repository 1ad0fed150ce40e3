"""Decodes the quantized formats of safetensors checkpoints."""
