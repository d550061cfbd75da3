"""General utilities: files, settings, concurrency and progress."""
