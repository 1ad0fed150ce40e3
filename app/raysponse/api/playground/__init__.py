"""The chat page at /. Its scripts and styles are in `static`."""
