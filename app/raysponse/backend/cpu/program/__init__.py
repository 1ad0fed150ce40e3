"""Writes a model in the form that the kernels run: packed matrices, and a program of operations."""
