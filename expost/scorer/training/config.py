"""The settings of a training job."""

from typing import Literal

from pydantic import Field

from expost.utils.settings import StrictModel

CPU_BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_BACKBONE = "HuggingFaceTB/SmolLM2-360M-Instruct"


class TrainConfig(StrictModel):
    """The keys of `expost train --config`, which docs/scorer.md describes."""

    backbone: str | None = None
    criteria: list[str] | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    max_length: int | None = Field(default=None, ge=32)

    loss: Literal["log", "brier"] = "log"
    prefix_weight: float = Field(default=0.5, ge=0)
    contrast_weight: float = Field(default=1.0, ge=0)
    pair_weight: float = Field(default=1.0, ge=0)

    epochs: int = Field(default=2, ge=1)
    patience: int = Field(default=2, ge=1)
    learning_rate: float | None = Field(default=None, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    warmup_share: float = Field(default=0.1, ge=0, lt=1)
    batch_size: int = Field(default=32, ge=1)
    candidates_per_prompt: int = Field(default=8, ge=1)
    frozen_share: float = Field(default=0.0, ge=0, le=1)
    dropout: bool = False
    lora_rank: int = Field(default=0, ge=0)

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    gradient_accumulation: int = Field(default=1, ge=1)
    gradient_checkpointing: bool = False
    shard: bool = False
    checkpoint_seconds: float = Field(default=300, ge=0)
    report_to: list[str] = Field(default_factory=list)

    calibration_share: float = Field(default=0.1, gt=0, le=0.5)
    test_share: float = Field(default=0.1, ge=0, le=0.5)
    seed: int = Field(default=0, ge=0)


class ClassWeights(StrictModel):
    """The loss weights of positive and negative labels."""

    passing: float = Field(gt=0)
    failing: float = Field(gt=0)


class WeightedTrainConfig(TrainConfig):
    """Only for the separation study. A scorer trained with class weights is saved uncalibrated."""

    class_weights: ClassWeights | None = None


def get_class_weights(config: TrainConfig) -> ClassWeights | None:
    """Return the class weights of `config`, or None if its loss is unweighted."""
    return config.class_weights if isinstance(config, WeightedTrainConfig) else None
