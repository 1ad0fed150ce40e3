"""transformers' model on the CPU kernels: its large matrices stay packed, and torch computes the rest in float32."""
