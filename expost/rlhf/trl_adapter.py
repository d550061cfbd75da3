"""The overrides of private TRL methods. benchmarks/rlhf_overrides.py measures the gain of each."""

from typing import Any

import torch
from trl import RLOOTrainer

from expost.generator.backends.transformers.causal_model import CausalModel
from expost.generator.base import Sampling
from expost.generator.likelihood import compute_completion_logits
from expost.rlhf.shared_prompts import sample_completions

PADDING_ID = -1


class SharedPromptRlooTrainer(RLOOTrainer):
    """Samples and computes likelihoods with one forward pass of each prompt for all samples.

    On a CPU, recomputing the prompt for every sample takes most of the step time.
    """

    def __init__(self, model: CausalModel, sampling: Sampling, *arguments: Any, **options: Any):
        super().__init__(*arguments, **options)
        self._causal_model, self._sampling = model, sampling
        self._should_keep_graph = False
        # The ids and the differentiable results of the pass that follows sampling.
        self._kept_pass: tuple[torch.Tensor, torch.Tensor] | None = None

    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any) -> list[list[int]]:
        # TRL next computes likelihoods with the weights that the loss will use. Keeping that graph
        # saves the loss's forward pass, but would defeat microbatches.
        self._should_keep_graph = self.args.gradient_accumulation_steps == 1
        with self.accelerator.autocast():
            return sample_completions(self._causal_model, prompt_ids, self._sampling)

    def _get_per_token_logps_and_entropies(  # type: ignore[override]
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        **_: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        ids = input_ids.where(attention_mask.bool(), PADDING_ID)
        if self._should_keep_graph:
            with torch.enable_grad():
                self._kept_pass = ids, self._compute_log_probs(model, ids, logits_to_keep, True)
            self._should_keep_graph, results = False, self._kept_pass[1].detach()
        elif self._kept_pass and torch.is_grad_enabled():
            (kept_ids, results), self._kept_pass = self._kept_pass, None
            # TRL shuffles the rows between the two calls.
            results = results[:, [*map(kept_ids.tolist().index, ids.tolist())]]
        else:
            batch_results = [
                self._compute_log_probs(model, batch_ids, logits_to_keep, compute_entropy)
                for batch_ids in ids.split(batch_size or len(ids))
            ]
            results = torch.cat(batch_results, dim=1)
        log_probs, entropies = results
        return log_probs, entropies.detach() if compute_entropy else None, None

    def _compute_log_probs(
        self, model: Any, ids: torch.Tensor, completion_length: int, compute_entropy: bool
    ) -> torch.Tensor:
        """Return log-probabilities and entropies as [2, row, token], with 0 for padding."""
        prompts = _remove_padding(ids[:, :-completion_length])
        completions = _remove_padding(ids[:, -completion_length:])
        with self.accelerator.autocast():
            logits_tv = compute_completion_logits(model, prompts, completions)
        log_probs_tv = (logits_tv / self.temperature).log_softmax(1)
        completion_mask = ids[:, -completion_length:] != PADDING_ID
        results = log_probs_tv.new_zeros(2, *completion_mask.shape)
        target_ids = ids[:, -completion_length:][completion_mask]
        results[0][completion_mask] = log_probs_tv.gather(1, target_ids[:, None])[:, 0]
        if compute_entropy:
            detached_tv = log_probs_tv.detach()
            results[1][completion_mask] = -(detached_tv.exp() * detached_tv).sum(1)
        return results


def _remove_padding(ids: torch.Tensor) -> list[list[int]]:
    return [row[row != PADDING_ID].tolist() for row in ids]
