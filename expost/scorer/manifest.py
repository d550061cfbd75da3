"""`expost.json`: a scorer's metadata, stored beside its Hugging Face model and tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from expost.data.provenance import LabelSource
from expost.errors import InputError, get_first_line
from expost.scorer.distribution.check import FILE_NAME as DISTRIBUTION_FILE_NAME
from expost.scorer.distribution.check import DistributionRecord
from expost.scorer.template import Template
from expost.stats.calibration import Calibrator, PrefixCalibrator
from expost.utils.settings import StrictModel

FILE_NAME = "expost.json"
FORMAT_VERSION = 1
# Digests of the prompts that trained or calibrated the scorer, which can't also certify it.
SEEN_FILE_NAME = "seen_prompts.txt"
SUMMARY_FILE_NAME = "summary.json"
# For a scorer that records no base rate, neither here nor in its summary.
DEFAULT_BASE_RATE = 0.25
# A factor of 0 would give all capped candidates the same score.
MIN_BASE_RATE = 1e-6
# Files of a previous scorer that saving removes. Other files in the directory are preserved.
OWN_FILES = (
    "model*.safetensors*",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "added_tokens.json",
    "special_tokens_map.json",
    "reliability.png",
    DISTRIBUTION_FILE_NAME,
)

Meaning = Literal["acceptability", "win_rate", "weighted"]


class Readout(StrictModel):
    """A criterion's raw logit, from the outputs of a model that was trained elsewhere."""

    weights: list[float]
    bias: float


class Head(StrictModel):
    """How one criterion's probability is computed from the model's outputs."""

    calibrator: Calibrator = Calibrator()
    prefix_calibrator: PrefixCalibrator | None = None
    readout: Readout | None = None
    # The mean label of the calibration rows.
    base_rate: float | None = Field(default=None, ge=0, le=1)

    @property
    def max_capped_score(self) -> float:
        """The upper bound on a score where the prompt was shortened or the input is flagged."""
        return DEFAULT_BASE_RATE if self.base_rate is None else max(self.base_rate, MIN_BASE_RATE)


class Probe(StrictModel):
    """An example whose token ids and scores must be reproduced when the scorer is loaded."""

    prompt: str
    completion: str
    ids: list[int]
    scores: list[float]


class ChatServer(StrictModel):
    """An OpenAI-compatible server that runs a generative model in place of saved weights."""

    url: str
    model: str
    labels: tuple[str, ...] = Field(min_length=2)
    # The index of the token that holds the label, in a typical reply.
    label_index: int = Field(ge=0)


class Manifest(StrictModel):
    """The contents of `expost.json`."""

    format_version: Literal[1] = 1
    # A digest of the weights and of everything here that affects a score.
    fingerprint: str = ""
    backbone: str
    meaning: Meaning
    criteria: dict[str, Head]
    template: Template
    max_length: int
    packed: bool
    probes: list[Probe] = []  # noqa: RUF012  pydantic copies defaults.
    probe_dtype: Literal["float32", "mixed"] = "float32"
    training: dict[str, Any] | None = None
    # The source of the calibration labels. None if they don't record it.
    label_source: LabelSource | None = None
    chat_server: ChatServer | None = None
    distribution: DistributionRecord | None = None

    @model_validator(mode="after")
    def _check_criteria(self) -> Self:
        if not self.criteria:
            raise ValueError("there are no criteria")
        return self

    @property
    def has_prefix_calibrators(self) -> bool:
        """Whether every criterion is calibrated for unfinished candidates."""
        return all(head.prefix_calibrator for head in self.criteria.values())

    @classmethod
    def read(cls, directory: str | Path) -> Self:
        """Read the manifest of a scorer directory.

        Raises:
            InputError: If the file is missing, damaged or of a later format version.
        """
        path = Path(directory) / FILE_NAME
        if not path.is_file():
            raise InputError(
                f"{directory} is not a scorer: it has no {FILE_NAME}. "
                "Make one with `expost train` or `expost calibrate`."
            )
        try:
            data = json.loads(path.read_bytes())
            version = data["format_version"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{path} is damaged ({get_first_line(error)}). Copy it again."
            ) from None
        if version != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}. Upgrade expost to read it.")
        return cls.parse(data, str(path))

    def update_heads(self, field: str, values: Mapping[str, Any]) -> Self:
        """Return a copy in which `field` is set for each criterion that `values` names."""
        heads = dict(self.criteria)
        for name, value in values.items():
            heads[name] = heads[name].model_copy(update={field: value})
        return self.model_copy(update={"criteria": heads})


def read_seen_prompts(directory: str | Path) -> set[str]:
    """Return the digests of the prompts that trained or calibrated a saved scorer.

    Raises:
        InputError: If the scorer's list of seen prompts can't be read.
    """
    path = Path(directory) / SEEN_FILE_NAME
    try:
        return set(path.read_text().split())
    except (OSError, ValueError) as error:
        raise InputError(f"can't read {path} ({get_first_line(error)}). Copy it again.") from None


def read_inherited_prompts(model: str | Path | None) -> set[str]:
    """Return the seen prompts of a starting model, which has none unless it is a scorer.

    Args:
        model: A directory or a Hugging Face name. None stands for the default backbone.

    Raises:
        InputError: If `model` is a scorer directory without its list of seen prompts.
    """
    if model is None:
        return set()
    if Path(model).is_dir():
        is_scorer = any((Path(model) / name).exists() for name in (FILE_NAME, SEEN_FILE_NAME))
        return read_seen_prompts(model) if is_scorer else set()
    from transformers.utils import cached_file

    try:
        path = cached_file(str(model), SEEN_FILE_NAME)
    except OSError:
        return set()  # There is no such file. Loading the model reports an invalid name.
    return read_seen_prompts(Path(path).parent) if path else set()
