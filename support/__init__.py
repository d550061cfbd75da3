"""Fakes, tiny models and server launchers that the tests and benchmarks share."""
