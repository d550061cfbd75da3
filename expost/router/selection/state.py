"""The selection state of many prompts, updated as their candidates arrive.

Live routing, offline routing, replay, tuning and certification all run this one implementation.
Subclasses add a fallback generator and agreement; `create_state` chooses the class.
Axes: p prompt, c criterion, b bin of the quality q, k mixture component.
"""

import copy
from typing import Any, Self

import numpy as np

from expost.router.policy.compiled import CLARIFY, REFUSE, SHOW, CompiledPolicy
from expost.router.selection.records import UNPLANNED_STOPS, Observation, Outcomes, Stop
from expost.router.selection.score_model import BIN_CENTERS, get_bin_indices, get_score_model
from expost.stats.arrays import Bools, Floats, Ints, logit, sigmoid

# Selects prompts of a state: an array of indices, a mask or a slice.
PromptIndices = Any
ALL_PROMPTS = slice(None)
# The weight, in candidates, of the pool's mean length in a prompt's expected length.
LENGTH_PRIOR_COUNT = 2


class SelectionState:
    """The best candidate so far of each prompt, and what its other candidates imply.

    The tuning pool says nothing about a prompt that is out of scope, or whose chosen candidate is
    uncertifiable. Such a prompt gets the uncorrected probability and the uncertified threshold.

    Args:
        compiled: The policy.
        prompt_count: The number of prompts.
        rng: Draws the random choices of `soft_best_of_n`.
    """

    def __init__(
        self, compiled: CompiledPolicy, prompt_count: int, rng: np.random.Generator | None = None
    ):
        self.compiled, self.policy = compiled, compiled.policy
        self.samples = np.zeros(prompt_count, dtype=np.int64)
        self.tokens = np.zeros(prompt_count)
        self.stop = np.zeros(prompt_count, dtype=np.int64)
        self.choice = np.zeros(prompt_count, dtype=np.int64)
        self.best_quality = np.zeros(prompt_count)
        self.uncertifiable = np.zeros(prompt_count, dtype=bool)
        self.out_of_scope = np.zeros(prompt_count, dtype=bool)
        # Whether a streamed candidate was committed to, and its probability at that time.
        self.released = np.zeros(prompt_count, dtype=bool)
        self.release_probability = np.full(prompt_count, np.nan)
        self._is_best_greedy = np.zeros(prompt_count, dtype=bool)
        self._repeat_count = np.zeros(prompt_count)
        # Over the finished candidates whose token count is known.
        self._length_sum, self._length_count = np.zeros((2, prompt_count))
        # 0: not eligible; 1: eligible, but cut off by the caller's limit; 2: eligible and finished.
        self._best_tier = np.zeros(prompt_count, dtype=np.int64)
        self._best_key = np.full(prompt_count, -np.inf)
        self._logit_sum = np.zeros(prompt_count)
        self._clarity_sum, self._clarity_count = np.zeros((2, prompt_count))
        self._score_model = get_score_model(compiled)
        self._log_posterior_pk = np.zeros((prompt_count, 1)) + self._score_model.log_prior_k
        self._rng = rng
        self._release_offset = 0.0

    @property
    def eligible(self) -> Bools:
        """Whether each prompt has a candidate that may be shown."""
        return self._best_tier > 0

    def mark_out_of_scope(self, prompts: PromptIndices) -> None:
        """Record that the tuning pool doesn't describe `prompts`. It matters under `max_risk`."""
        if self.policy.max_risk is not None:
            self.out_of_scope[prompts] = True

    def interrupt(self, prompts: PromptIndices, reason: Stop) -> None:
        """End the search for `prompts` before the policy would have."""
        self.stop[prompts] = reason
        # A tuning pool without a generator could run out of candidates in the same way.
        if reason in UNPLANNED_STOPS or self.compiled.generator is not None:
            self.mark_out_of_scope(prompts)

    def observe(self, prompts: PromptIndices, observation: Observation) -> None:
        """Add one candidate to each of `prompts`."""
        quality, tier = self._read_observation(prompts, observation)
        self._update_choice(prompts, observation, quality, tier)
        self.samples[prompts] += 1
        self.tokens[prompts] += observation.tokens
        self._logit_sum[prompts] += logit(quality)
        self._repeat_count[prompts] += observation.repeated & np.logical_not(observation.partial)
        if self.compiled.tuning:
            # The tokens of a cancelled candidate depend on timing, and so must not affect stopping.
            has_length = ~(np.isnan(observation.tokens) | observation.partial)
            self._length_sum[prompts] += np.where(has_length, observation.tokens, 0)
            self._length_count[prompts] += has_length
        bins = get_bin_indices(quality * (tier > 0), observation.greedy)
        self._log_posterior_pk[prompts] += self._score_model.log_likelihood_bk[bins]

    def assess_prefix(
        self, prompts: PromptIndices, prefix: Observation, wave_size: int
    ) -> tuple[Bools, Floats]:
        """Return whether each prompt's growing candidate may be released, and its probability.

        It may if a finished candidate with these scores would be shown and, unless it is committed
        to already, would also be the best so far and end the search. The state is unchanged.
        """
        trial = self.copy(prompts)
        trial._release_offset = self.compiled.tuning.release_offset if self.compiled.tuning else 0.0
        trial.observe(ALL_PROMPTS, prefix)
        actions, probability, _ = trial._choose_actions(ALL_PROMPTS)
        is_best = trial.choice == trial.samples - 1
        continues = trial.update_stop_reasons(ALL_PROMPTS, wave_size)
        is_last = ~(continues | trial.needs_fallback(ALL_PROMPTS))
        return (actions == SHOW) & is_best & is_last, probability

    def needs_fallback(self, prompts: PromptIndices) -> Bools:
        """Return whether a candidate of the fallback generator is worth its price now."""
        return np.zeros_like(self.released[prompts])

    def commit(self, prompts: PromptIndices, probability: Floats) -> None:
        """Make the next candidate of `prompts` their choice and their last, whatever its scores."""
        self.released[prompts] = True
        self.release_probability[prompts] = probability
        self._best_tier[prompts] = -1

    def meets_threshold(self, prompt: int, candidates: Observation) -> Bools:
        """Return whether each of one prompt's `candidates` would be shown if it were the choice."""
        trial = self.copy(np.full(len(candidates.scores), prompt))
        trial._assume_choices(candidates)
        is_shown = trial._choose_actions(ALL_PROMPTS)[0] == SHOW
        return is_shown & candidates.allowed & self.compiled.meets_floors(candidates.scores)

    def get_correction_features(self, prompts: PromptIndices) -> Floats:
        """Return the features of `Correction` for each prompt's best candidate."""
        samples = np.maximum(self.samples[prompts], 1)
        features = np.ones((len(samples), 5))
        features[:, 0] = logit(self.best_quality[prompts])
        # The mean is shrunk towards 0, since a few candidates say little about their prompt.
        features[:, 1] = self._logit_sum[prompts] / (samples + 1)
        features[:, 2] = np.log(samples)
        features[:, 4] = self._is_best_greedy[prompts]
        return features

    def compute_expected_improvement(
        self, prompts: PromptIndices, wave_size: int, cost: Floats
    ) -> Floats:
        """Return the expected fall from the current `cost` if `wave_size` more are drawn."""
        compiled = self.compiled
        next_probability_pb, show_from = self._correct(prompts, BIN_CENTERS[None], False)
        next_actions_pb = compiled.choose_actions(next_probability_pb, show_from)
        next_cost_pb = compiled.compute_cost(next_actions_pb, next_probability_pb)
        cost_p1 = self._apply_options(prompts, cost[:, None])
        improvement_pb = np.maximum(cost_p1 - self._apply_options(prompts, next_cost_pb), 0)
        maximum_pb = self._score_model.predict_maximum(self._log_posterior_pk[prompts], wave_size)
        # A repeat improves nothing, and those so far estimate the chance of another.
        novelty = 1 - self._repeat_count[prompts] / (self.samples[prompts] + 1)
        return (maximum_pb * improvement_pb).sum(1) * novelty

    def compute_relative_length(self, prompts: PromptIndices) -> Floats | float:
        """Return the expected tokens of the next draw, in units of an average candidate's."""
        tuning = self.compiled.tuning
        if tuning is None or tuning.mean_tokens is None:
            return 1.0
        length_sum = self._length_sum[prompts] / tuning.mean_tokens + LENGTH_PRIOR_COUNT
        length = length_sum / (self._length_count[prompts] + LENGTH_PRIOR_COUNT)
        return length * tuning.spent_share if self.policy.cancel_below else length

    def update_stop_reasons(self, prompts: PromptIndices, wave_size: int) -> Bools:
        """Record why each of `prompts` stops, if it does. Return True for those that draw again."""
        compiled, policy = self.compiled, self.policy
        next_sizes = np.minimum(policy.max_samples - self.samples[prompts], wave_size)
        stop = np.zeros(len(next_sizes), dtype=np.int64)
        if policy.max_tokens is not None:
            stop[self.tokens[prompts] >= policy.max_tokens] = Stop.MAX_TOKENS
        if compiled.stops_early and next_sizes.any():
            if compiled.sample_price:
                price = compiled.sample_price * self.compute_relative_length(prompts)
                cost = self._compute_cost(prompts)
                for size in set(next_sizes.tolist()) - {0}:
                    # No draw saves more than the whole cost, and that bound is quick to compute.
                    improvement = cost
                    if (cost > price * size).any():
                        improvement = np.minimum(
                            cost, self.compute_expected_improvement(prompts, size, cost)
                        )
                    stop[(next_sizes == size) & (improvement <= price * size)] = Stop.NOT_WORTH_IT
            if compiled.good_enough is not None:
                actions, probability, _ = self._choose_actions(prompts)
                stop[(actions == SHOW) & (probability >= compiled.good_enough)] = Stop.GOOD_ENOUGH
        stop[next_sizes < 1] = int(Stop.MAX_SAMPLES)
        stop[self.released[prompts]] = int(Stop.RELEASED)
        self.stop[prompts] = stop
        return stop == int(Stop.NOT_YET)

    def get_cancel_thresholds(self, prompts: PromptIndices, is_final_wave: Bools) -> Floats:
        """Return the prefix quality below which a candidate of the next wave is cancelled."""
        threshold = self.policy.cancel_below or 0.0
        # Some candidate must finish, or there would be nothing to show.
        return np.where(is_final_wave & (self._best_tier[prompts] == 0), 0.0, threshold)

    def get_outcomes(self) -> Outcomes:
        """Return the decision for every prompt, given the candidates so far."""
        actions, probability, show_from = self._choose_actions(ALL_PROMPTS)
        never = np.zeros(len(actions), dtype=bool)
        return Outcomes(
            action=actions,
            choice=self.choice,
            probability=probability,
            show_from=show_from,
            eligible=self.eligible,
            released=self.released,
            release_probability=self.release_probability,
            uncertifiable=self.uncertifiable,
            out_of_scope=self.out_of_scope,
            samples=self.samples,
            tokens=self.tokens,
            stop=self.stop,
            primary_tokens=self.tokens,
            used_fallback=never,
            fallback_failed=never,
            clarity=self._get_clarity(ALL_PROMPTS) if self.policy.clarify else self._clarity_sum,
        )

    def copy(self, prompts: PromptIndices) -> Self:
        """Return an independent state of `prompts`, which may repeat."""
        state = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(state, name, value[prompts].copy())
        return state

    def _read_observation(
        self, prompts: PromptIndices, observation: Observation
    ) -> tuple[Floats, Ints]:
        """Record what the candidates say about their prompts, and return their quality and tier."""
        compiled = self.compiled
        if compiled.clarity_index is not None:
            self._clarity_sum[prompts] += observation.scores[:, compiled.clarity_index]
            self._clarity_count[prompts] += 1
        eligible = observation.allowed & compiled.meets_floors(observation.scores)
        return compiled.aggregate_scores(observation.scores), eligible * (2 - observation.cut_off)

    def _update_choice(
        self, prompts: PromptIndices, observation: Observation, quality: Floats, tier: Ints
    ) -> None:
        key = quality
        if self.policy.softness:
            # By the Gumbel-max trick, the argmax is a draw in proportion to exp(q / softness).
            self._rng = self._rng or np.random.default_rng()
            key = quality / self.policy.softness + self._rng.gumbel(size=len(quality))
        best_tier = self._best_tier[prompts]
        is_best = np.where(tier == best_tier, key > self._best_key[prompts], tier > best_tier)
        self._best_key[prompts] = np.where(is_best, key, self._best_key[prompts])
        self._replace_choice(prompts, is_best, observation, quality, tier)

    def _replace_choice(
        self,
        prompts: PromptIndices,
        is_best: Bools,
        observation: Observation,
        quality: Floats,
        tier: Ints,
    ) -> None:
        for array, values in (
            (self._best_tier, tier),
            (self.best_quality, quality),
            (self.choice, self.samples[prompts]),
            (self.uncertifiable, observation.uncertifiable),
            (self._is_best_greedy, observation.greedy),
        ):
            array[prompts] = np.where(is_best, values, array[prompts])

    def _assume_choices(self, candidates: Observation) -> None:
        """Make candidate i the choice of entry i, in a state that repeats one prompt."""
        indices = np.arange(len(self.choice))
        self.best_quality = self.compiled.aggregate_scores(candidates.scores)
        self.uncertifiable[:] = candidates.uncertifiable
        self._is_best_greedy &= indices == self.choice
        self.choice = indices

    def _get_clarity(self, prompts: PromptIndices) -> Floats:
        """Return the mean score on the criterion of `clarify`, or 1 if there is none yet."""
        count = self._clarity_count[prompts]
        return np.where(count > 0, self._clarity_sum[prompts] / np.maximum(count, 1), 1.0)

    def _compute_clarify_cost(self, prompts: PromptIndices) -> Floats:
        """Return the expected cost of asking, which is infinite where that is no option."""
        clarity = self._get_clarity(prompts)
        is_option = (clarity < 0.5) & ~self.released[prompts]
        return np.where(is_option, self.compiled.compute_clarify_cost(clarity), np.inf)

    def _apply_options(self, prompts: PromptIndices, cost_pb: Floats) -> Floats:
        """Lower each cost to that of any cheaper option that remains once drawing has stopped."""
        if self.policy.clarify is None:
            return cost_pb
        return np.minimum(cost_pb, self._compute_clarify_cost(prompts)[:, None])

    def _compute_cost(self, prompts: PromptIndices) -> Floats:
        """Return the expected cost of showing, escalating or refusing now."""
        actions, probability, _ = self._choose_answer_actions(prompts)
        return self.compiled.compute_cost(actions, probability)

    def _correct(
        self, prompts: PromptIndices, quality_pb: Floats, is_greedy: Bools | bool
    ) -> tuple[Floats, Floats]:
        """Return the chance that a chosen candidate of this quality passes, and its threshold."""
        compiled = self.compiled
        is_cautious = (self.out_of_scope[prompts] | self.uncertifiable[prompts])[:, None]
        show_from = np.where(is_cautious, compiled.uncertified_show_from, compiled.show_from)
        if compiled.tuning is None:
            return quality_pb, show_from
        correction = compiled.tuning.correction
        offset = self.get_correction_features(prompts)[:, 1:4] @ correction.weights[1:4]
        offset += correction.greedy * is_greedy
        corrected = sigmoid(correction.own * logit(quality_pb) + offset[:, None])
        return np.where(is_cautious, quality_pb, corrected), show_from

    def _estimate_probability(self, prompts: PromptIndices) -> tuple[Floats, Floats]:
        """Return the probability and the threshold of each prompt's best candidate."""
        quality_p1, is_greedy = self.best_quality[prompts, None], self._is_best_greedy[prompts]
        probability_p1, show_from_p1 = self._correct(prompts, quality_p1, is_greedy)
        return probability_p1[:, 0], show_from_p1[:, 0]

    def _choose_actions(self, prompts: PromptIndices) -> tuple[Ints, Floats, Floats]:
        """Return the action, probability and threshold of each prompt's best candidate."""
        actions, probability, show_from = self._choose_answer_actions(prompts)
        if self.policy.clarify:
            cost = self.compiled.compute_cost(actions, probability)
            actions = np.where(self._compute_clarify_cost(prompts) < cost, CLARIFY, actions)
        return actions, probability, show_from

    def _choose_answer_actions(self, prompts: PromptIndices) -> tuple[Ints, Floats, Floats]:
        """Like `_choose_actions`, but without `clarify`."""
        probability, show_from = self._estimate_probability(prompts)
        if self._release_offset:
            probability = sigmoid(logit(probability) + self._release_offset)
        actions = self.compiled.choose_actions(probability, show_from)
        return np.where(self._best_tier[prompts] > 0, actions, REFUSE), probability, show_from
