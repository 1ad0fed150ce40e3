"""Steps as replayed graphs."""
