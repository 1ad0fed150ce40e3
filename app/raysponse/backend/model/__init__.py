"""What every forward path shares: the interface, transformers' model, and the check against its logits."""
