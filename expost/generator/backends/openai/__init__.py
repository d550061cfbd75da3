"""The back end for vLLM and other OpenAI-compatible servers."""
