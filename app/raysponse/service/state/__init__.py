"""What a turn loads from the store and saves there."""
