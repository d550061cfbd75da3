"""The prompts, scorers and pools that studies start from."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic import Field

from expost.data import demo_task
from expost.data.messages import Text
from expost.data.reading import read_entries, read_prompts
from expost.data.records import Row
from expost.data.splits import compute_prompt_digest
from expost.eval.studies.stages import Stage, Stages
from expost.generator import Generator, Sampling, generator_context
from expost.generator.pool import sample_pool
from expost.reporting.results import get_model_stamp
from expost.scorer.training.config import TrainConfig
from expost.scorer.training.train import train
from expost.utils.progress import track_progress
from expost.utils.settings import PathOrHubId, StrictModel

# A path with this value selects the built-in demo task.
DEMO = "demo"
DEMO_PROMPTS, DEMO_PROMPT_SEED = 4000, 200


class ScorerRecipe(StrictModel):
    """The data and settings for a scorer that the study trains."""

    data: PathOrHubId
    rows: int | None = Field(default=None, ge=1)
    training: TrainConfig = TrainConfig()

    def load_records(self) -> list[dict[str, Any]]:
        """Read the training records from `data`, at most `rows` of them."""
        source = demo_task.POOL if self.data == DEMO else self.data
        entries = list(read_entries(source, self.training.columns, report=False))
        if self.rows:
            # Sorting by digest selects pseudo-random prompts and keeps a prompt's rows adjacent.
            entries = sorted(entries, key=lambda entry: compute_prompt_digest(entry.prompt))[
                : self.rows
            ]
        return [entry.record for entry in entries]


def get_or_train_scorer(scorer: str | ScorerRecipe, stages: Stages) -> Path:
    """Return the scorer's directory. A recipe is trained first, unless it is cached."""
    if isinstance(scorer, str):
        return Path(scorer)
    return get_or_train_on_records(scorer.load_records(), scorer.training, stages)


def get_or_train_on_records(
    records: list[dict[str, Any]], training: TrainConfig, stages: Stages
) -> Path:
    """Return the directory of a scorer that is trained on `records`, unless it is cached."""
    directory = stages.get_path("scorer", [repr(records), training])
    if not directory.exists():
        train(records, directory, training)
    return directory


def load_prompts(source: str) -> list[Text]:
    """Read the prompts in `source`, or generate those of the demo task."""
    if source == DEMO:
        return list(demo_task.make_prompts(DEMO_PROMPTS, DEMO_PROMPT_SEED))
    return read_prompts(source)


def get_or_sample_pool(
    stages: Stages,
    generator: str,
    model: str | None,
    prompts: Sequence[Text],
    sample_count: int,
    sampling: Sampling,
) -> tuple[list[list[Row]], Stage]:
    """Return `sample_count` candidates per prompt, and the stage that caches them.

    The generator is opened only on a cache miss.
    """

    def sample(opened: Generator) -> list[Any]:
        groups = sample_pool(opened, prompts, sample_count, sampling)
        return list(track_progress(groups, "Sampling", len(prompts)))

    with ExitStack() as stack:
        stage = stages.get_or_compute(
            "pool",
            [get_model_stamp(generator), model, prompts, sample_count, sampling],
            sample,
            lambda: stack.enter_context(generator_context(generator, model)),
        )
    return [[Row(**record) for record in group] for group in stage.value], stage
