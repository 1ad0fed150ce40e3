"""The application's config, and what it takes from its environment."""
