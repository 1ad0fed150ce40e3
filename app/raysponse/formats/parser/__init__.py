"""The parser: model output in, deltas out."""
