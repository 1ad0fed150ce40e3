"""The fused CPU path: Llama-like models in our own C kernels."""
