"""The sampling settings that a live request uses for each generator."""

from typing import NamedTuple

from expost.generator import Generator, Sampling
from expost.generator.identity import get_token_limit, parse_identity
from expost.generator.temperatures import Temperatures, get_requested_temperature
from expost.router.policy.compiled import CompiledPolicy, GeneratorIdentities
from expost.router.search.fallback import FallbackGenerator


class DrawSettings(NamedTuple):
    """The settings of retries, the temperatures, the fallback's settings, and their identities."""

    sampling: Sampling
    temperatures: Temperatures
    fallback_sampling: Sampling
    identities: GeneratorIdentities


def resolve_settings(
    compiled: CompiledPolicy,
    generator: Generator,
    fallback: FallbackGenerator | None,
    requested: Sampling,
) -> DrawSettings:
    """Resolve the `requested` settings under a policy.

    A request without `max_tokens` gets the certified pool's, if that is all that differs.
    """
    temperatures = compiled.policy.resolve_temperatures(get_requested_temperature(requested))
    if requested.top_k == 1:
        temperatures = temperatures._replace(first=temperatures.retry)
    sampling = requested.with_temperature(temperatures.retry)
    if sampling.max_tokens is None and compiled.certified and compiled.generator:
        limited = sampling.model_copy(update={"max_tokens": get_token_limit(compiled.generator)})
        if generator.get_identity(limited, temperatures.first) == compiled.generator:
            sampling = limited
    identity = generator.get_identity(sampling, temperatures.first)
    if fallback is None:
        return DrawSettings(sampling, temperatures, sampling, GeneratorIdentities(identity))
    fallback_sampling = _resolve_fallback_sampling(compiled, requested, temperatures)
    identities = GeneratorIdentities(identity, fallback.get_identity(fallback_sampling))
    return DrawSettings(sampling, temperatures, fallback_sampling, identities)


def _resolve_fallback_sampling(
    compiled: CompiledPolicy, requested: Sampling, temperatures: Temperatures
) -> Sampling:
    """Use the first candidate's settings, but the tuning pool's where the request sets none."""
    sampling, tuned = requested.with_temperature(temperatures.first), compiled.identities.fallback
    if tuned is None or " and " in tuned:
        return sampling
    if temperatures.requested is None and (temperature := parse_identity(tuned).get("temperature")):
        sampling = sampling.with_temperature(float(temperature))
    is_unset = requested.max_tokens is None or "max_tokens" not in requested.model_fields_set
    if is_unset and (limit := get_token_limit(tuned)):
        sampling = sampling.model_copy(update={"max_tokens": limit})
    return sampling
