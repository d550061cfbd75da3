"""The decision log, the review queue and replay."""
