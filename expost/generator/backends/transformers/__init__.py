"""The in-process transformers back end."""
