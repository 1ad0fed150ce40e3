"""What a client can ask for, in any protocol: items, tools and settings."""
