"""From deltas to a response's items and events."""
