"""A replica's start and its updates: what is tried again, what is reported, and what restarts it."""
