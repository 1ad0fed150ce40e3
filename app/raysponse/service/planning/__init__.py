"""From a turn to a job. All that can refuse a request is here."""
