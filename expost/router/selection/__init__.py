"""The decision core: pure NumPy, with no I/O."""
