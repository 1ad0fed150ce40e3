"""One reply, from its first event to its last."""
