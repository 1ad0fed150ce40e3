"""The OpenAPI description, which /docs shows."""
