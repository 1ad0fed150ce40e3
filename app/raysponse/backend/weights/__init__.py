"""Reads the weights of a checkpoint in any format, by the names that transformers' model has for them."""
