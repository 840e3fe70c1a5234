"""Compare initializations and learning rates by training with them."""
