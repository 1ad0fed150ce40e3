"""vLLM as a model's engine. It batches, caches, runs the model and samples; its tokens are read as in our own."""
