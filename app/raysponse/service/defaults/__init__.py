"""Where a setting's value comes from when a request leaves it out."""
