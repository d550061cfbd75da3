"""Records, the layouts people store them in, splits by prompt, and the demo task."""
