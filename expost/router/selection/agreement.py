"""Selection by agreement: candidates with the same answer form a group, and groups compete.

At most one answer is right, so the groups and "none of them" share one softmax. The best-scored
member of the most probable group is the choice, and that group's probability is its quality.

Axes: p prompt, g group, f feature, h hypothesis, s signal.
"""

from typing import override

import numpy as np

from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.fitted import StoppingWeights, VoteWeights
from expost.router.selection.fallback import FallbackState
from expost.router.selection.records import NO_ANSWER, Observation
from expost.router.selection.state import PromptIndices, SelectionState
from expost.stats.arrays import Floats, Ints, logit, sigmoid

GROUP = np.dtype(
    [
        ("answer_id", np.int64),
        ("votes", np.float64),
        ("logit_sum", np.float64),
        ("greedy", bool),
        ("fallback", bool),
        # Those of the best member.
        ("index", np.int64),
        ("tier", np.int64),
        ("quality", np.float64),
        ("uncertifiable", bool),
    ]
)
INITIAL_GROUP_COUNT = 4
# Further draws are modelled as one signal, which multiplies the odds of one hypothesis (the leader,
# a rival or neither is right) by one of these factors. A stronger signal takes more draws.
SIGNAL_STRENGTHS = np.array([3.0, 10.0, 100.0, 1000.0])
SIGNAL_FACTORS_SH = 1 + (SIGNAL_STRENGTHS[:, None, None] - 1) * np.eye(3)
SIGNAL_WEIGHTS_S = np.repeat(SIGNAL_STRENGTHS**-0.5 / (SIGNAL_STRENGTHS + 2), 3)
# Keeps the logarithms of the stopping features finite.
FEATURE_FLOOR = 1e-4
# More remaining draws than this make no further difference.
MAX_REMAINING_DRAWS = 8


class AgreementState(FallbackState):
    """Counts votes, and stops by a fitted estimate of what each further draw saves.

    Only finished, eligible candidates vote. Any other, or one without an answer, is a group alone.
    """

    def __init__(
        self, compiled: CompiledPolicy, prompt_count: int, rng: np.random.Generator | None = None
    ):
        super().__init__(compiled, prompt_count, rng)
        tuning = compiled.tuning
        self._vote_weights = ((tuning and tuning.votes) or VoteWeights()).weights.tolist()
        self._stopping_weights = (
            (tuning and tuning.stopping) or StoppingWeights()
        ).weights.tolist()
        self.groups_pg = np.zeros((prompt_count, INITIAL_GROUP_COUNT), GROUP)
        self._answer_id = np.full(prompt_count, NO_ANSWER)
        self._member_quality, self._rival_probability = np.zeros((2, prompt_count))

    def get_vote_features(self, prompts: PromptIndices) -> Floats:
        """Return the features of `VoteWeights` as [prompt, group, feature]."""
        groups_pg = self.groups_pg[prompts]
        votes_pg = np.maximum(groups_pg["votes"], 1)
        count_p1 = np.maximum(groups_pg["votes"].sum(1, keepdims=True), 1)
        features = [
            np.log(votes_pg),
            votes_pg - 1,
            -np.log(np.maximum(count_p1 - votes_pg, 0) + 1),
            logit(groups_pg["quality"]),
            groups_pg["logit_sum"] / votes_pg,
            groups_pg["greedy"],
            groups_pg["fallback"],
            groups_pg["answer_id"] == NO_ANSWER,
            np.log(count_p1),
            np.ones(1),
        ]
        return np.stack(np.broadcast_arrays(*features), axis=-1)

    def get_stopping_features(self, prompts: PromptIndices, remaining: Ints) -> Floats:
        """Return the features of `StoppingWeights`, where `remaining` more draws are allowed."""
        probability, _ = self._estimate_probability(prompts)
        leader = np.where(self.eligible[prompts], probability, 0.0)
        samples = np.maximum(self.samples[prompts], 1)
        # An answer that has not been drawn yet is a rival too.
        rival = np.clip(self._rival_probability[prompts], (1 - leader) / (samples + 1), 1 - leader)
        information = self._compute_value_of_information(prompts, leader, rival)
        shares = [information, rival / np.maximum(leader, rival), 1 - leader]
        counts = [samples, np.clip(remaining, 1, MAX_REMAINING_DRAWS)]
        logarithms = np.log([*(share + FEATURE_FLOOR for share in shares), *counts])
        return np.column_stack([*logarithms, np.ones(len(samples))])

    @override
    def compute_expected_improvement(
        self, prompts: PromptIndices, wave_size: int, cost: Floats
    ) -> Floats:
        remaining = self.policy.max_samples - self.samples[prompts]
        log_saving = self.get_stopping_features(prompts, remaining) @ self._stopping_weights
        return wave_size * self.compiled.bad_cost * np.exp(np.minimum(log_saving, 0))

    def _compute_value_of_information(
        self, prompts: PromptIndices, leader: Floats, rival: Floats
    ) -> Floats:
        """Return what a signal is expected to save by changing the decision, in units of `bad`."""
        compiled = self.compiled
        actions, _, show_from = self._choose_answer_actions(prompts)
        prior_ph = np.column_stack([leader, rival, 1 - leader - rival])
        joint_psh = prior_ph[:, None] * SIGNAL_FACTORS_SH.reshape(-1, 3)
        evidence_ps = joint_psh.sum(-1)
        leader_ps, best_ps = (
            joint_psh[..., 0] / evidence_ps,
            joint_psh[..., :2].max(-1) / evidence_ps,
        )
        unchanged_ps = compiled.compute_realised_cost(actions[:, None], leader_ps)
        changed_ps = compiled.compute_cost(
            compiled.choose_actions(best_ps, show_from[:, None]), best_ps
        )
        saving_ps = self._apply_options(prompts, unchanged_ps) - self._apply_options(
            prompts, changed_ps
        )
        return (np.maximum(saving_ps, 0) * evidence_ps) @ SIGNAL_WEIGHTS_S / compiled.bad_cost

    @override
    def _update_choice(
        self, prompts: PromptIndices, observation: Observation, quality: Floats, tier: Ints
    ) -> None:
        self._add_votes(prompts, observation, quality, tier, is_fallback=False)

    @override
    def _update_choice_with_fallback(
        self, prompts: PromptIndices, observation: Observation, quality: Floats, tier: Ints
    ) -> None:
        self._add_votes(prompts, observation, quality, tier, is_fallback=True)

    def _add_votes(
        self,
        prompts: PromptIndices,
        observation: Observation,
        quality: Floats,
        tier: Ints,
        is_fallback: bool,
    ) -> None:
        indices = np.arange(len(self.samples))[prompts]
        if self.groups_pg["votes"][indices, -1].any():
            extension = np.zeros((len(self.samples), INITIAL_GROUP_COUNT), GROUP)
            self.groups_pg = np.hstack([self.groups_pg, extension])
        answer_ids = np.where(tier == 2, observation.answer_ids, NO_ANSWER)
        is_same_pg = self.groups_pg["answer_id"][indices] == answer_ids[:, None]
        is_same_pg &= answer_ids[:, None] != NO_ANSWER
        # Groups fill from the left, so this is the answer's group, or else the first empty one.
        slots = (is_same_pg | (self.groups_pg["votes"][indices] == 0)).argmax(1)
        groups = self.groups_pg[indices, slots]
        is_best = (groups["votes"] == 0) | (quality > groups["quality"])
        member = self.samples[indices], tier, quality, observation.uncertifiable
        for name, values in zip(("index", "tier", "quality", "uncertifiable"), member, strict=True):
            groups[name] = np.where(is_best, values, groups[name])
        groups["answer_id"] = answer_ids
        groups["votes"] += 1
        groups["logit_sum"] += logit(quality)
        groups["greedy"] |= observation.greedy
        groups["fallback"] |= is_fallback
        self.groups_pg[indices, slots] = groups
        self._choose_leaders(indices)

    def _choose_leaders(self, indices: Ints) -> None:
        groups_pg = self.groups_pg[indices]
        logits_pg = np.clip(self.get_vote_features(indices) @ self._vote_weights, -300, 300)
        odds_pg = np.exp(logits_pg) * (groups_pg["tier"] > 0)
        probability_pg = odds_pg / (1 + odds_pg.sum(1, keepdims=True))
        is_top_tier_pg = groups_pg["tier"] == groups_pg["tier"].max(1, keepdims=True)
        keys_pg = np.where(is_top_tier_pg & (groups_pg["votes"] > 0), logits_pg, -np.inf)
        leader_slots = np.arange(len(indices)), keys_pg.argmax(1)
        leaders = groups_pg[leader_slots]
        self.best_quality[indices] = probability_pg[leader_slots]
        probability_pg[leader_slots] = 0
        self._rival_probability[indices] = probability_pg.max(1)
        for array, name in (
            (self.choice, "index"),
            (self._best_tier, "tier"),
            (self.uncertifiable, "uncertifiable"),
            (self._is_best_greedy, "greedy"),
            (self._member_quality, "quality"),
            (self._answer_id, "answer_id"),
        ):
            array[indices] = leaders[name]

    @override
    def _estimate_probability(self, prompts: PromptIndices) -> tuple[Floats, Floats]:
        # The fallback's candidate is a vote, so its own calibration doesn't apply.
        probability, show_from = SelectionState._estimate_probability(self, prompts)
        # Votes never lift a candidate whose scores are cautious.
        ceiling = np.where(self.uncertifiable[prompts], self._member_quality[prompts], 1.0)
        return np.minimum(probability, ceiling), show_from

    @override
    def _assume_choices(self, candidates: Observation) -> None:
        """Only the winning group's members can be shown, each lowered by its gap in score."""
        is_member = (candidates.answer_ids == self._answer_id) & (self._answer_id != NO_ANSWER)
        self._best_tier *= is_member | (np.arange(len(self.choice)) == self.choice)
        quality = self.compiled.aggregate_scores(candidates.scores)
        self.best_quality = sigmoid(
            logit(self.best_quality) + np.minimum(logit(quality) - logit(self._member_quality), 0)
        )
        self._member_quality, self.uncertifiable[:] = quality, candidates.uncertifiable
