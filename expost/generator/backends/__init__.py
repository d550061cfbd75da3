"""The implementations of `Generator`."""
