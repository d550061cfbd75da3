"""Train a scorer on labels and pairs."""
