"""Sample candidates from a server, from vLLM in process, or with transformers."""

from expost.generator.base import Candidate, Generator, Sampling
from expost.generator.factory import generator_context, is_url, open_generator

__all__ = ["Candidate", "Generator", "Sampling", "generator_context", "is_url", "open_generator"]
