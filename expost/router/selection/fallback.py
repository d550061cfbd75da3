"""Selection with a stronger generator, whose one candidate is a request's last draw.

Axes: p prompt, b and f bins of the quality q.
"""

from dataclasses import replace
from typing import override

import numpy as np

from expost.router.policy.compiled import SHOW, CompiledPolicy
from expost.router.policy.fitted import BIN_COUNT
from expost.router.selection.records import Observation, Outcomes, Stop
from expost.router.selection.score_model import (
    BIN_CENTERS,
    FALLBACK,
    GREEDY,
    PROMPT,
    SAMPLED,
    get_bin_indices,
)
from expost.router.selection.state import ALL_PROMPTS, PromptIndices, SelectionState
from expost.stats.arrays import Bools, Floats, Ints, logit, sigmoid


class FallbackState(SelectionState):
    """Treats the fallback generator as an option that remains after every other draw.

    So a draw from the primary generator is also worth the fallback call that it may save.
    `samples` and `tokens` count the primary generator alone.
    """

    def __init__(
        self, compiled: CompiledPolicy, prompt_count: int, rng: np.random.Generator | None = None
    ):
        super().__init__(compiled, prompt_count, rng)
        self.can_fall_back = np.full(prompt_count, self.policy.has_fallback)
        self.used_fallback, self.fallback_failed = np.zeros((2, prompt_count), dtype=bool)
        self._fallback_tokens, self._prompt_logit = np.zeros((2, prompt_count))

    def observe_prompt(self, prompts: PromptIndices, scores: Floats) -> None:
        """Add each prompt's own scores: those of an empty prefix."""
        quality = self.compiled.aggregate_scores(scores)
        self._prompt_logit[prompts] = logit(quality)
        bins = get_bin_indices(quality, PROMPT)
        self._log_posterior_pk[prompts] += self._score_model.log_likelihood_bk[bins]

    def skip_primary(self, prompts: PromptIndices, is_greedy_first: Bools | bool) -> Bools:
        """Stop those of `prompts` whose first draw isn't worth its price beside the fallback's.

        Returns:
            Whether each of `prompts` stopped.
        """
        indices = np.arange(len(self.samples))[prompts]
        trial = self.copy(indices.repeat(BIN_COUNT))
        quality = np.tile(BIN_CENTERS, len(indices))
        greedy = np.broadcast_to(is_greedy_first, len(indices))
        trial.best_quality, trial._is_best_greedy = quality, greedy.repeat(BIN_COUNT)
        trial._logit_sum, trial._best_tier[:], trial.samples[:] = logit(quality), 2, 1
        bins = get_bin_indices(quality, trial._is_best_greedy)
        trial._log_posterior_pk += self._score_model.log_likelihood_bk[bins]
        cost_pb = trial._apply_options(ALL_PROMPTS, trial._compute_cost(ALL_PROMPTS)[:, None])
        sampled_pb, greedy_pb = (
            self._score_model.predict_next(self._log_posterior_pk[prompts], source)
            for source in (SAMPLED, GREEDY)
        )
        chances_pb = np.where(greedy[:, None], greedy_pb, sampled_pb)
        drawing_cost = (chances_pb * cost_pb.reshape(-1, BIN_COUNT)).sum(1)
        skipping_cost = self._apply_options(prompts, self._compute_cost(prompts)[:, None])[:, 0]
        skips = skipping_cost < drawing_cost + self.compiled.sample_price
        skips &= self.needs_fallback(prompts)
        self.stop[indices[skips]] = Stop.FALLBACK
        return skips

    @override
    def needs_fallback(self, prompts: PromptIndices) -> Bools:
        is_possible = self.can_fall_back[prompts] & ~self.released[prompts]
        if not is_possible.any():
            return is_possible
        if self.policy.max_tokens is not None:
            is_possible &= self.tokens[prompts] < self.policy.max_tokens
        if self.policy.good_enough is not None:
            actions, probability, _ = self._choose_actions(prompts)
            is_possible &= (actions != SHOW) | (probability < self.policy.good_enough)
        cost_p1 = super()._apply_options(prompts, self._compute_cost(prompts)[:, None])
        return is_possible & (self._compute_fallback_cost(prompts, cost_p1) < cost_p1)[:, 0]

    def observe_fallback(self, prompts: PromptIndices, observation: Observation) -> None:
        """Add the fallback generator's candidate to each of `prompts`."""
        quality, tier = self._read_observation(prompts, observation)
        self._update_choice_with_fallback(prompts, observation, quality, tier)
        self.used_fallback[prompts], self.can_fall_back[prompts] = True, False
        self._fallback_tokens[prompts] = observation.tokens

    def record_fallback_failure(self, prompts: PromptIndices) -> None:
        """Record that the fallback generator gave no candidate. The other options remain."""
        self.fallback_failed[prompts], self.can_fall_back[prompts] = True, False
        self.mark_out_of_scope(prompts)

    def get_fallback_features(self, prompts: PromptIndices, quality: Floats) -> Floats:
        """Return the features of the fallback's `Correction` for candidates of this `quality`."""
        samples = self.samples[prompts]
        features = np.zeros((len(samples), 5))
        features[:, 0], features[:, 3] = logit(quality), 1
        peers = self._logit_sum[prompts] / (samples + 1)
        features[:, 1] = np.where(samples > 0, peers, self._prompt_logit[prompts] / 2)
        return features

    @override
    def get_outcomes(self) -> Outcomes:
        return replace(
            super().get_outcomes(),
            samples=self.samples + self.used_fallback,
            tokens=self.tokens + self._fallback_tokens,
            used_fallback=self.used_fallback,
            fallback_failed=self.fallback_failed,
        )

    def _update_choice_with_fallback(
        self, prompts: PromptIndices, observation: Observation, quality: Floats, tier: Ints
    ) -> None:
        probability = self._calibrate(prompts, quality[:, None], observation.uncertifiable)[:, 0]
        best_tier, (best_probability, _) = (
            self._best_tier[prompts],
            self._estimate_probability(prompts),
        )
        is_best = np.where(tier == best_tier, probability > best_probability, tier > best_tier)
        is_best |= self.samples[prompts] == 0
        self._replace_choice(prompts, is_best, observation, quality, tier)

    def _calibrate(
        self, prompts: PromptIndices, quality_pb: Floats, uncertifiable: Bools | bool
    ) -> Floats:
        """Return the chance that a fallback candidate of this quality passes."""
        if (tuning := self.compiled.fallback_tuning) is None:
            return quality_pb
        features = self.get_fallback_features(prompts, np.array(0.5))
        offset = features @ tuning.correction.weights
        calibrated = sigmoid(tuning.correction.own * logit(quality_pb) + offset[:, None])
        is_cautious = self.out_of_scope[prompts] | uncertifiable
        return np.where(is_cautious[:, None], quality_pb, calibrated)

    @override
    def _estimate_probability(self, prompts: PromptIndices) -> tuple[Floats, Floats]:
        probability, show_from = super()._estimate_probability(prompts)
        is_fallback = self.used_fallback[prompts] & (self.choice[prompts] == self.samples[prompts])
        if is_fallback.any():
            quality_p1 = self.best_quality[prompts, None]
            calibrated = self._calibrate(prompts, quality_p1, self.uncertifiable[prompts])[:, 0]
            probability = np.where(is_fallback, calibrated, probability)
        return probability, show_from

    @override
    def _apply_options(self, prompts: PromptIndices, cost_pb: Floats) -> Floats:
        cost_pb = super()._apply_options(prompts, cost_pb)
        if not (is_possible := self.can_fall_back[prompts]).any():
            return cost_pb
        with_fallback_pb = np.minimum(cost_pb, self._compute_fallback_cost(prompts, cost_pb))
        return np.where(is_possible[:, None], with_fallback_pb, cost_pb)

    def _compute_fallback_cost(self, prompts: PromptIndices, cost_pb: Floats) -> Floats:
        """Return the expected cost, price included, of falling back where stopping costs this."""
        compiled, costs = self.compiled, self.policy.costs
        assert costs is not None and costs.fallback is not None
        is_cautious = self.out_of_scope[prompts, None]
        probability_pf = self._calibrate(prompts, BIN_CENTERS[None], False)
        show_from = np.where(is_cautious, compiled.uncertified_show_from, compiled.show_from)
        cost_pf = compiled.compute_cost(
            compiled.choose_actions(probability_pf, show_from), probability_pf
        )
        usable_share = compiled.fallback_tuning.usable_share if compiled.fallback_tuning else 1.0
        chances_pf = self._score_model.predict_next(self._log_posterior_pk[prompts], FALLBACK)
        # Without `costs.refuse`, a request with no showable candidate costs as a bad answer.
        expected_pb = (1 - usable_share) * np.nan_to_num(cost_pb, posinf=costs.bad)
        for chance, cost in zip(usable_share * chances_pf.T, cost_pf.T, strict=True):
            expected_pb += chance[:, None] * np.minimum(cost_pb, cost[:, None])
        return costs.fallback + expected_pb
