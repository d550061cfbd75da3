"""Greedy first: the temperatures of a prompt's first candidate and of its retries.

The most likely answer passes far more often than a sampled one, and is shorter.
"""

from typing import NamedTuple

from expost.generator.base import GREEDY_TEMPERATURE, Sampling

DEFAULT_RETRY_TEMPERATURE = 0.8


class Temperatures(NamedTuple):
    """The caller's temperature, if any, and those that follow from it."""

    requested: float | None
    first: float
    retry: float

    @property
    def is_greedy_first(self) -> bool:
        """Whether the first candidate is greedy, and the others are sampled."""
        return self.first < GREEDY_TEMPERATURE <= self.retry


def resolve_temperatures(
    requested: float | None, first: float | None = None, retry: float | None = None
) -> Temperatures:
    """Choose the temperature of the first candidate and of the others.

    Args:
        requested: The caller's temperature. Above 0, it applies to every candidate but a `first`.
        first: A policy's `first_temperature`.
        retry: A policy's `retry_temperature`, which applies where `requested` is None or 0.
    """
    if requested is not None and requested >= GREEDY_TEMPERATURE:
        return Temperatures(requested, requested if first is None else first, requested)
    return Temperatures(
        requested, first or 0.0, DEFAULT_RETRY_TEMPERATURE if retry is None else retry
    )


def get_requested_temperature(sampling: Sampling) -> float | None:
    """Return the temperature of `sampling` if it was set explicitly."""
    return sampling.temperature if "temperature" in sampling.model_fields_set else None
