"""Files, vector stores and their chunks."""
