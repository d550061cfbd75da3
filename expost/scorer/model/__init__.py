"""The scorer's neural network, and attention over shared prefixes."""
