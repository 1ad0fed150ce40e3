"""What every forward path shares: the interface, transformers' model, and the checks and trial at load."""
