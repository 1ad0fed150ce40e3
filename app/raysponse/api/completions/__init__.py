"""Chat Completions and text completions."""
