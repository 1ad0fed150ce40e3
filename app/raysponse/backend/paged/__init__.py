"""transformers' own layers over a paged cache."""
