"""The prefix cache: which pages each sequence holds, and where pages go when the device has no room for them."""
