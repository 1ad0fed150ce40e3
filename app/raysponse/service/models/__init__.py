"""The other deployments, as the ingress calls them."""
