"""Choose the selection state for a policy, so that an unused feature costs nothing."""

import numpy as np

from expost.router.policy.compiled import CompiledPolicy
from expost.router.selection.agreement import AgreementState
from expost.router.selection.fallback import FallbackState
from expost.router.selection.state import SelectionState


def create_state(
    compiled: CompiledPolicy, prompt_count: int, rng: np.random.Generator | None = None
) -> SelectionState:
    """Return the state of `prompt_count` prompts that have no candidates yet."""
    if compiled.policy.agreement:
        return AgreementState(compiled, prompt_count, rng)
    if compiled.policy.has_fallback:
        return FallbackState(compiled, prompt_count, rng)
    return SelectionState(compiled, prompt_count, rng)
