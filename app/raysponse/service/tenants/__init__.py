"""Who a request is from, what they may use, and what they have used."""
