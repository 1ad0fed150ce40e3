"""Batches: files of requests, answered on spare capacity."""
