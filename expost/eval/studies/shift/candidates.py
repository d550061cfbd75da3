"""The cached stages that turn a generator into scored and gold-labelled candidates."""

import logging
from dataclasses import dataclass, fields
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from expost.data.messages import Text, get_completion_text
from expost.data.records import Row
from expost.eval.studies import inputs
from expost.eval.studies.shift.config import Config
from expost.eval.studies.shift.gold import get_gold_labels
from expost.eval.studies.stages import Stage, Stages
from expost.reporting.results import get_model_stamp
from expost.rlhf.job import is_transformers_model
from expost.router.offline.pool import Pool
from expost.router.offline.rows import Groups, flatten_groups
from expost.router.policy.config import Policy
from expost.scorer.held_out import read_held_out_scores
from expost.scorer.manifest import Manifest
from expost.stats.arrays import Bools, Floats, Ints

log = logging.getLogger(__name__)


@dataclass(eq=False)
class LabelledPool:
    """Scored and gold-labelled candidates, as [prompt, candidate] arrays padded with zeros.

    Attributes:
        is_greedy_first: Whether each prompt's first candidate was drawn at temperature 0.
        sampling_seconds: Per candidate. NaN for a pool that was read from `gold.pool`.
        scoring_seconds: Per candidate.
        flagged_pn: Whether the scorer flagged the candidate as out of distribution.
        log_ratio_pn: The log-probability under its own generator less that under the base one.
        kl_pn: An estimate of its generator's KL from the base one.
    """

    groups: list[list[Row]]
    is_greedy_first: bool
    sampling_seconds: float
    scoring_seconds: float
    present_pn: Bools
    scores_pnc: Floats
    gold_pnc: Floats
    tokens_pn: Floats
    flagged_pn: Floats
    spurious_pn: Floats
    log_ratio_pn: Floats
    kl_pn: Floats

    @cached_property
    def sizes(self) -> Ints:
        """The number of candidates of each prompt."""
        return np.asarray(self.present_pn.sum(1))

    @cached_property
    def router_pool(self) -> Pool:
        """The router's view. A candidate's label is its index, which survives shuffling."""
        present_pn, text_ids = self.present_pn, dict[str, int]()
        texts = [get_completion_text(row.completion) for row in flatten_groups(self.groups)]
        candidate_indices = present_pn.nonzero()[1]
        # Truncated candidates stay eligible, so that arms select from the exact base distribution.
        return Pool.from_flat(
            self.sizes,
            self.scores_pnc[present_pn],
            tokens=self.tokens_pn[present_pn],
            greedy=(candidate_indices == 0) & self.is_greedy_first,
            text_ids=[text_ids.setdefault(text, len(text_ids)) for text in texts],
            labels=candidate_indices,
        )

    def prepend_greedy(self, greedy: Self) -> Self:
        """Return a pool in which the one candidate per prompt of `greedy` comes first."""
        arrays = {
            field.name: np.concatenate([getattr(greedy, field.name), getattr(self, field.name)], 1)
            for field in fields(self)
            if field.name.endswith(("_pn", "_pnc"))
        }
        groups = [first + rest for first, rest in zip(greedy.groups, self.groups, strict=True)]
        return type(self)(groups, True, self.sampling_seconds, self.scoring_seconds, **arrays)


@dataclass
class GeneratorPools:
    """One generator's samples and greedy answers. A stored pool may lack the latter."""

    sampled: LabelledPool
    greedy: LabelledPool | None

    @cached_property
    def routed(self) -> LabelledPool:
        """The candidates that the router draws from: the greedy answer, then the samples."""
        return self.sampled.prepend_greedy(self.greedy) if self.greedy else self.sampled


def sample_candidates(
    config: Config, stages: Stages, generator: str, prompts: list[Text], sample_count: int | None
) -> tuple[Groups, Stage]:
    """Return `sample_count` samples per prompt, or for None the greedy answer, and their stage."""
    sampling = config.sampling.with_default_seed(config.seed)
    if sample_count is None:
        sampling = sampling.with_temperature(0.0)
    model = config.model if generator == config.generator else None
    return inputs.get_or_sample_pool(stages, generator, model, prompts, sample_count or 1, sampling)


class PoolBuilder:
    """Builds pools with one scorer, whose scores every arm uses unchanged.

    Raises:
        InputError: If the scorer lacks a criterion of `config`, or is not calibrated.
    """

    def __init__(self, config: Config, stages: Stages, scorer_directory: Path):
        self.config, self.stages, self.scorer_directory = config, stages, scorer_directory
        manifest = Manifest.read(scorer_directory)
        criteria, self.fingerprint = list(manifest.criteria), manifest.fingerprint
        unit_weights = dict.fromkeys(config.criteria, 1.0)
        Policy(weights=unit_weights, costs={"bad": 1}).check_scorer(criteria, manifest.meaning)  # type: ignore[arg-type]
        self._criterion_count = len(criteria)
        self._criterion_indices = [criteria.index(name) for name in config.criteria]
        self.get_scorer = cache(self._load_scorer)

    def _load_scorer(self) -> Any:
        from expost.scorer.scorer import Scorer

        return Scorer.load(self.scorer_directory)

    def read_held_out_scores(self) -> list[Floats]:
        """Return the scores from which an untuned router estimates its stopping prior."""
        groups = read_held_out_scores(self.scorer_directory, self._criterion_count)
        return [group[:, self._criterion_indices] for group in groups]

    def score_rows(self, rows: list[Row], pool_key: str) -> tuple[Floats, Bools, float]:
        """Return the scores of `rows`, their out-of-distribution flags, and the seconds taken."""
        stage = self.stages.get_or_compute(
            "scores",
            [pool_key, self.fingerprint],
            lambda scorer: _compute_scores(scorer, rows),
            self.get_scorer,
        )
        values = np.array(stage.value)
        # A stored stage may have no column of flags.
        flags = values[:, self._criterion_count :].any(1)
        return values[:, self._criterion_indices], flags, stage.seconds

    def sample_pools(
        self, generator: str, prompts: list[Text], sample_count: int
    ) -> GeneratorPools:
        """Sample, score and label the answers of `generator`, and measure their KL."""
        config = self.config
        groups, stage = sample_candidates(config, self.stages, generator, prompts, sample_count)
        divergence_2r = np.zeros((2, 1))
        if generator != config.generator:
            divergence_2r = self._get_divergence(generator, groups, stage)
        sampled = self.score_and_label(groups, stage, divergence_2r)
        groups, stage = sample_candidates(config, self.stages, generator, prompts, None)
        divergence_2r = self._get_greedy_divergence(groups, stage)
        return GeneratorPools(sampled, self.score_and_label(groups, stage, divergence_2r))

    def _get_divergence(self, generator: str, groups: Groups, pool_stage: Stage) -> Floats:
        """Return every row's log-ratio and KL against the base generator."""
        base = str(self.config.generator)

        def compute_divergence() -> list[list[float]]:
            tuned, reference = self._load_likelihood(generator), self._load_likelihood(base)
            return [row.tolist() for row in tuned.compute_kl(reference, flatten_groups(groups))]

        stage_inputs = [pool_stage.key, get_model_stamp(base)]
        return np.array(self.stages.get_or_compute("kl", stage_inputs, compute_divergence).value)

    def _get_greedy_divergence(self, groups: Groups, pool_stage: Stage) -> Floats:
        """Return −ln π0 of each answer, the KL of always giving it; NaN if π0 is not computable."""
        base, sampling = str(self.config.generator), self.config.sampling
        is_filtered = sampling.is_greedy or sampling.top_k or sampling.top_p < 1
        if is_filtered or not is_transformers_model(base):
            return np.full((2, 1), np.nan)
        stage = self.stages.get_or_compute(
            "likelihood",
            [pool_stage.key, get_model_stamp(base), sampling.temperature],
            lambda model: model.compute_log_likelihoods(flatten_groups(groups))[0].tolist(),
            lambda: self._load_likelihood(base),
        )
        return -np.array([stage.value] * 2)

    def _load_likelihood(self, generator: str) -> Any:
        from expost.generator.likelihood import LikelihoodModel

        return LikelihoodModel(generator, self.config.sampling.temperature)

    def score_and_label(
        self, groups: Groups, pool_stage: Stage, divergence_2r: Floats
    ) -> LabelledPool:
        """Build the pool of `groups`. `divergence_2r` is broadcast to [log-ratio or KL, row]."""
        config, rows = self.config, flatten_groups(groups)
        if config.gold.pool:
            labels = np.array([[row.labels[name] for name in config.criteria] for row in rows])
        else:
            labels = get_gold_labels(
                config.gold, config.criteria, rows, pool_stage.key, self.stages
            )
        scores, flags, scoring_seconds = self.score_rows(rows, pool_stage.key)
        pool = Pool.from_flat([len(group) for group in groups], scores)
        spurious = (
            config.misspecified.measure()(rows) if config.misspecified else np.zeros(len(rows))
        )
        log_ratios, divergences = np.broadcast_to(divergence_2r, (2, len(rows)))
        return LabelledPool(
            groups=[list(group) for group in groups],
            is_greedy_first=False,
            sampling_seconds=pool_stage.seconds / len(rows),
            scoring_seconds=scoring_seconds / len(rows),
            present_pn=pool.present_pn,
            scores_pnc=pool.pad(scores),
            gold_pnc=pool.pad(labels),
            tokens_pn=pool.pad(np.array([row.tokens for row in rows], dtype=float)),
            flagged_pn=pool.pad(flags.astype(float)),
            spurious_pn=pool.pad(spurious),
            log_ratio_pn=pool.pad(log_ratios),
            kl_pn=pool.pad(divergences),
        )


def _compute_scores(scorer: Any, rows: list[Row]) -> list[list[float]]:
    """Return each row's scores, followed by its out-of-distribution flag."""
    candidates = [(row.prompt, row.completion) for row in rows]
    result = scorer.score_candidates(candidates, show_progress=True)
    if scorer.truncation_stats:
        log.warning("%s", scorer.truncation_stats)
    return list(np.column_stack([result.scores, result.out_of_distribution]).tolist())
