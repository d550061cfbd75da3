"""Certified policies for the fake scorer and the mock generator, made without tuning."""

from expost import Policy
from expost.generator import Sampling
from expost.router.policy.fitted import CERTIFICATE_METHOD, Certificate
from support.fakes import ScriptedGenerator


def make_certified_policy(scorer="numbers", show_from=0.8, **keys):
    """Return, as text, a policy that is certified for the fingerprint `scorer`."""
    generator = ScriptedGenerator()
    generator.model = "mock"
    temperatures = Policy().resolve_temperatures(None)
    sampling = Sampling(max_tokens=None, temperature=temperatures.retry)
    certificate = Certificate(
        show_from=show_from,
        scorer=scorer,
        generator=generator.get_identity(sampling, temperatures.first),
        policy="",
        prompts=100,
        shown=100,
        bad=0,
        method=CERTIFICATE_METHOD,
    )
    policy = Policy(max_risk=0.05, max_samples=1, certificate=certificate, **keys)
    certificate = certificate.model_copy(update={"policy": policy.decision_digest})
    return policy.replace(certificate=certificate).model_dump_json(exclude_unset=True)
