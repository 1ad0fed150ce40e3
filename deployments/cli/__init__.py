"""The `raysponse` command."""
