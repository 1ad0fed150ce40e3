"""Replies that outlive their request and their ingress: background ones, and those with an idempotency key."""
