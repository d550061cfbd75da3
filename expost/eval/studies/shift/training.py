"""The RLHF and DPO runs of a shift study."""

import gc
import logging
from dataclasses import dataclass, field
from typing import Any, Literal

from expost.data.messages import Text
from expost.data.records import Row
from expost.errors import InputError
from expost.eval.studies.shift.candidates import GeneratorPools, PoolBuilder, sample_candidates
from expost.reporting.results import compute_digest
from expost.rlhf.config import KlPenalty, RlhfConfig
from expost.rlhf.job import RlhfJob
from expost.router.offline.rows import flatten_groups

log = logging.getLogger(__name__)


@dataclass
class PreferenceData:
    """DPO's (chosen, rejected) pairs, with the cost of sampling and scoring them."""

    pairs: list[tuple[Row, Row]] = field(default_factory=list)
    seconds: float = 0.0
    tokens: int = 0


@dataclass(eq=False)
class TrainedGenerator:
    """One training setup. `seeds`, `records` and `pools` have one entry per run."""

    method: Literal["rlhf", "dpo"]
    penalty: KlPenalty
    misspecified: bool = False
    data: PreferenceData = field(default_factory=PreferenceData)
    seeds: list[int] = field(default_factory=list)
    records: list[dict[str, Any]] = field(default_factory=list)
    pools: list[GeneratorPools] = field(default_factory=list)

    @property
    def name(self) -> str:
        """A label such as "RLHF λ=0.05"."""
        label = self.penalty.format_label("β" if self.method == "dpo" else "λ")
        return f"{self.method.upper()} {label}"


class StudyTrainer:
    """Trains on `prompts`, which must not include a test prompt.

    Raises:
        InputError: If there are no prompts, or the generator or sampling can't be trained.
    """

    def __init__(self, builder: PoolBuilder, rlhf: RlhfConfig, prompts: list[Text]):
        if not prompts:
            raise InputError("no prompts are left for RLHF. Add some, or lower test_prompts.")
        self.builder, self.config, self.rlhf, self.prompts = builder, builder.config, rlhf, prompts
        # Validates the settings before anything is sampled.
        self._make_job(TrainedGenerator("rlhf", rlhf.kl_penalties[0]), rlhf.seed)

    def train_all(self, test_prompts: list[Text]) -> list[TrainedGenerator]:
        """Train every setup with every seed, and build each result's pools on `test_prompts`."""
        config = self.config
        generators = [TrainedGenerator("rlhf", penalty) for penalty in config.get_kl_penalties()]
        if config.dpo and (data := self._build_preference_data()).pairs:
            for penalty in config.dpo_settings.get_kl_penalties(self.rlhf):
                generators.append(TrainedGenerator("dpo", penalty, data=data))
        for penalty in config.get_kl_penalties(True) if config.misspecified else []:
            generators.append(TrainedGenerator("rlhf", penalty, misspecified=True))
        for seed in config.seeds or [self.rlhf.seed]:
            for generator in generators:
                directory, record = self._run_job(self._make_job(generator, seed))
                pools = self.builder.sample_pools(directory, test_prompts, config.rlhf_samples)
                generator.seeds.append(seed)
                generator.records.append(record)
                generator.pools.append(pools)
        return generators

    def _make_job(self, generator: TrainedGenerator, seed: int) -> RlhfJob:
        config = self.config
        settings = config.dpo_settings.apply(self.rlhf) if generator.method == "dpo" else self.rlhf
        spurious = config.misspecified if generator.misspecified else None
        job_fields = config.model_dump(include={"generator", "weights", "sampling"}) | {
            "scorer": str(self.builder.scorer_directory),
            "prompts": self.prompts,
            "config": settings.model_copy(update={"seed": seed}),
            "spurious": spurious and spurious.spurious,
            "kl_price": generator.penalty.price,
            "best_of": generator.penalty.best_of,
            "pairs": generator.data.pairs,
        }
        return RlhfJob.parse(job_fields, "rlhf")

    def _run_job(self, job: RlhfJob) -> tuple[str, dict[str, Any]]:
        """Return the trained generator's directory and its record."""
        stage_directory = self.builder.stages.directory
        directories = stage_directory / f"rlhf-{job.key}", stage_directory / "rlhf-work"
        if not (self.config.accelerate or job.config.vllm):
            return str(directories[0]), job.run(*directories)
        import torch

        # The subprocess needs the GPU memory that this process still holds.
        self.builder.get_scorer.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()
        return str(directories[0]), job.launch(*directories, self.config.accelerate)

    def _build_preference_data(self) -> PreferenceData:
        """Pair each prompt's best and worst sample by the reward that RLHF trains on."""
        config, dpo = self.config, self.config.dpo_settings
        prompts = sorted(self.prompts, key=lambda prompt: compute_digest(config.seed, prompt))
        prompts = prompts[: dpo.prompts or self.rlhf.steps * self.rlhf.prompts_per_step]
        groups, stage = sample_candidates(
            config,
            self.builder.stages,
            str(config.generator),
            prompts,
            dpo.samples or self.rlhf.samples_per_prompt,
        )
        rows = flatten_groups(groups)
        scores, _, scoring_seconds = self.builder.score_rows(rows, stage.key)
        rewards_pn = (scores @ config.make_weight_vector(config.weights)).reshape(len(groups), -1)
        pairs = []
        for group, rewards_n in zip(groups, rewards_pn, strict=True):
            chosen, rejected = group[rewards_n.argmax()], group[rewards_n.argmin()]
            if chosen.completion != rejected.completion:
                pairs.append((chosen, rejected))
        if len(pairs) < len(groups):
            log.warning(
                "DPO has %d pairs from %d prompts: the samples of the others have equal rewards.",
                len(pairs),
                len(groups),
            )
        token_count = sum(row.tokens or 0 for row in rows)
        return PreferenceData(pairs, stage.seconds + scoring_seconds, token_count)
