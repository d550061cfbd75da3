"""Detect prompts and candidates that are unlike a scorer's data, from their text alone."""
