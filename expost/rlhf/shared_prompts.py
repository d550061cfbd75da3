"""Sample from a model in training with one forward pass of each prompt for all of its samples."""

import random
from collections.abc import Sequence

from expost.generator.backends.transformers.causal_model import CausalModel
from expost.generator.backends.transformers.decode_state import supports_shared_prefix
from expost.generator.backends.transformers.decoding import SequenceState, decode
from expost.generator.base import Sampling
from expost.rlhf import trl_setup
from expost.rlhf.config import RlhfConfig


def can_share_prompts(model: CausalModel, config: RlhfConfig) -> bool:
    """Return whether training can use `sample_completions` and `compute_completion_logits`."""
    # A recurrent cache, such as Qwen3.5's, is mutated by each step, and so has no gradient.
    return (
        supports_shared_prefix(model.network)
        and trl_setup.is_cpu_only()
        and trl_setup.get_distributed_state().num_processes == 1
        and not (config.vllm or config.gradient_checkpointing)
    )


def sample_completions(
    model: CausalModel, prompt_ids: Sequence[Sequence[int]], sampling: Sampling
) -> list[list[int]]:
    """Return the token ids of one completion per prompt. The caller seeds `random`."""
    assert sampling.max_tokens
    sequences = []
    for ids in prompt_ids:
        rng = random.Random(random.getrandbits(64))
        sequences.append(
            SequenceState(tuple(ids), sampling.max_tokens, sampling, rng, lambda _: None)
        )
    decode(model.network, sequences, model.end_tokens)
    return [sequence.tokens for sequence in sequences]
