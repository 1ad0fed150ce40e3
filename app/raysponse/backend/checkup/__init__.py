"""Checks and times the paged path on this machine's GPU, with random weights."""
