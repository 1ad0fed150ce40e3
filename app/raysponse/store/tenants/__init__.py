"""What the store knows of tenants: their keys, limits and usage, and all that they hold."""
