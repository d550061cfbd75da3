"""Run a trained scorer: in this process, or on a vLLM server."""
