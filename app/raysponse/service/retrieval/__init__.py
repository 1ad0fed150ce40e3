"""Uploaded files, and searching them."""
