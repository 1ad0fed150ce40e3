"""Tools that the server runs itself."""
