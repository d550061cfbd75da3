"""Splits a shift study's prompts between the scorer, training and the test, and runs its stages."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from expost.data.messages import Text
from expost.data.reading import group_by_prompt, read_pool
from expost.data.splits import compute_prompt_digest
from expost.errors import InputError
from expost.eval.studies import inputs
from expost.eval.studies.shift.candidates import (
    GeneratorPools,
    LabelledPool,
    PoolBuilder,
    sample_candidates,
)
from expost.eval.studies.shift.config import Config, SampledScorerRecipe
from expost.eval.studies.shift.gold import get_gold_labels
from expost.eval.studies.shift.training import StudyTrainer, TrainedGenerator
from expost.eval.studies.stages import Stage, Stages
from expost.reporting.results import compute_digest
from expost.router.offline.rows import Groups, flatten_groups
from expost.scorer.manifest import read_seen_prompts
from expost.stats.arrays import Floats

log = logging.getLogger(__name__)


@dataclass
class StudyPools:
    """The pools of every generator. `seen_prompt_count` counts prompts that the scorer saw."""

    base: GeneratorPools
    scorer_fingerprint: str
    held_out_scores: list[Floats]
    seen_prompt_count: int
    trained: list[TrainedGenerator] = field(default_factory=list)


def build_pools(config: Config, stages: Stages) -> StudyPools:
    """Run every stage that is not cached: train, sample, score and label.

    Raises:
        InputError: If too few prompts are unseen by the scorer, or none remain for RLHF.
    """
    if config.gold.pool:
        return _build_stored_pools(config, stages, config.gold.pool)
    # Read the inputs first, so that an invalid file fails before any training.
    prompts = inputs.load_prompts(str(config.prompts))
    eligible = shuffle_prompts(
        inputs.load_prompts(config.test_from) if config.test_from else prompts, config.seed
    )
    if isinstance(config.scorer, SampledScorerRecipe):
        reserved = set(list(eligible)[: config.test_prompts])
        shuffled = shuffle_prompts(prompts, config.seed)
        available = [prompt for digest, prompt in shuffled.items() if digest not in reserved]
        scorer_directory = _train_scorer_on_samples(config, config.scorer, stages, available)
    else:
        scorer_directory = inputs.get_or_train_scorer(config.scorer, stages)
    builder = PoolBuilder(config, stages, scorer_directory)
    seen_digests = read_seen_prompts(scorer_directory)
    unseen = [digest for digest in eligible if digest not in seen_digests]
    _check_unseen_prompt_count(len(unseen), len(eligible), config.test_prompts)
    test_by_digest = {digest: eligible[digest] for digest in unseen[: config.test_prompts]}
    test_prompts = list(test_by_digest.values())
    training_prompts = [
        prompt for prompt in prompts if compute_prompt_digest(prompt) not in test_by_digest
    ]
    trainer = StudyTrainer(builder, config.rlhf, training_prompts) if config.rlhf else None
    # Label the base pool first, so that an invalid gold source fails before RLHF starts.
    base = builder.sample_pools(str(config.generator), test_prompts, config.samples)
    return StudyPools(
        base,
        builder.fingerprint,
        builder.read_held_out_scores(),
        len(eligible) - len(unseen),
        trainer.train_all(test_prompts) if trainer else [],
    )


def shuffle_prompts(prompts: list[Text], seed: int) -> dict[str, Text]:
    """Return the distinct prompts by digest, in an order that does not depend on the file's."""
    by_digest = {compute_prompt_digest(prompt): prompt for prompt in prompts}
    return dict(sorted(by_digest.items(), key=lambda item: compute_digest(seed, item[0])))


def _train_scorer_on_samples(
    config: Config, recipe: SampledScorerRecipe, stages: Stages, prompts: list[Text]
) -> Path:
    """Train a scorer on the generator's gold-labelled samples and greedy answers."""
    if len(prompts) < recipe.prompts:
        raise InputError(
            f"scorer.prompts={recipe.prompts}, but only {len(prompts)} prompts are left after the "
            "test prompts."
        )
    records = []
    for sample_count in (None, recipe.samples):
        groups, stage = sample_candidates(
            config, stages, str(config.generator), prompts[: recipe.prompts], sample_count
        )
        rows = flatten_groups(groups)
        labels = get_gold_labels(config.gold, config.criteria, rows, stage.key, stages)
        for row, row_labels in zip(rows, labels.tolist(), strict=True):
            record = {"prompt": row.prompt, "completion": row.completion}
            records.append(record | dict(zip(config.criteria, row_labels, strict=True)))
    training = recipe.training.model_copy(update={"criteria": config.criteria})
    return inputs.get_or_train_on_records(records, training, stages)


def _build_stored_pools(config: Config, stages: Stages, source: str) -> StudyPools:
    all_groups = group_by_prompt(read_pool(source, config.criteria, config.gold.criteria)[0])
    assert not isinstance(config.scorer, SampledScorerRecipe)
    scorer_directory = inputs.get_or_train_scorer(config.scorer, stages)
    builder = PoolBuilder(config, stages, scorer_directory)
    seen_digests = read_seen_prompts(scorer_directory)
    groups = [
        group for group in all_groups if compute_prompt_digest(group[0].prompt) not in seen_digests
    ]
    _check_unseen_prompt_count(len(groups), len(all_groups), 2)

    def build_pool(groups: Groups, kl: float) -> LabelledPool:
        stage = Stage(compute_digest(flatten_groups(groups)), None, np.nan)
        return builder.score_and_label(groups, stage, np.full((2, 1), kl))

    greedy = [[row for row in group if row.greedy] for group in groups]
    sampled = [[row for row in group if not row.greedy] for group in groups]
    if all(sampled) and all(len(group) == 1 for group in greedy):
        base = GeneratorPools(build_pool(sampled, 0), build_pool(greedy, np.nan))
    else:
        if any(greedy):
            log.warning(
                "Greedy rows count as samples, because not every prompt of %s has exactly one "
                "greedy row and a sample.",
                source,
            )
        base = GeneratorPools(build_pool(groups, 0), None)
    seen_count = len(all_groups) - len(groups)
    return StudyPools(base, builder.fingerprint, builder.read_held_out_scores(), seen_count)


def _check_unseen_prompt_count(unseen_count: int, total_count: int, required_count: int) -> None:
    if unseen_count < required_count:
        raise InputError(
            f"the study needs {required_count} test prompts, but only {unseen_count} of "
            f"{total_count} are unseen by the scorer. Add prompts that it was not trained on, "
            "or lower test_prompts."
        )
    if unseen_count < total_count:
        log.info(
            "Excluded %d prompts from the test set: the scorer was trained on them.",
            total_count - unseen_count,
        )
