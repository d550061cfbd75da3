"""Utility lost by one reward model when raters disagree and the data is off-policy."""

from itertools import product
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from expost.eval.studies.stages import Stages
from expost.reporting.axes import add_baseline, create_line_axes
from expost.reporting.page import Report, Section, Table, build_metrics_table
from expost.stats.arrays import Floats, sigmoid
from expost.stats.bradley_terry import compute_win_rates, fit_reward
from expost.stats.tilt import maximize_within_kl
from expost.utils.settings import StrictModel

Mismatch = Annotated[float, Field(ge=0, le=30)]
Sharpness = Annotated[float, Field(gt=0, le=30)]
Utility = Annotated[float, Field(ge=0, le=1)]
Metrics = dict[str, Any]

VARIANT_LABELS = {
    "matched": "on-policy data",
    "mismatched": "mismatched data",
    "clipped": "mismatched, reward clipped",
    "moved": "mismatched, reference moved",
}


class Rater(StrictModel):
    """A group of raters: its share of the population, and its utility for every answer."""

    share: float = Field(gt=0)
    utilities: list[Utility] = Field(min_length=2, max_length=100)


# Against answer 3, answer 2 (utility 0.1 for all) wins more often than answer 1 (1 for 40%).
DEFAULT_RATERS = [Rater(share=0.4, utilities=[1, 0.1, 0]), Rater(share=0.6, utilities=[0, 0.1, 0])]


class Config(StrictModel):
    """The settings of a distortion study. `budget` is the KL budget in nats."""

    # The last answer is the one that the data over-represents.
    raters: list[Rater] = Field(default=DEFAULT_RATERS, min_length=1, max_length=100)
    beta: Sharpness = 10
    mismatch: Mismatch = 11.5
    budget: float = Field(default=0.143, gt=0)
    betas: list[Sharpness] = Field(default=[1, 3, 5, 7.5, 10, 15, 20], min_length=1, max_length=50)
    mismatches: list[Mismatch] = Field(
        default=[0, 0.5, 1, 2, 3, 5, 8, 11.5], min_length=1, max_length=50
    )
    clip: float = Field(default=0.5, gt=0)
    move: float = Field(default=0.5, gt=0, le=1)

    @model_validator(mode="after")
    def _validate_raters(self) -> Self:
        if len({len(rater.utilities) for rater in self.raters}) > 1:
            raise ValueError("every rater needs a utility for every answer")
        if not any(any(rater.utilities) for rater in self.raters):
            raise ValueError("some utility must be above 0")
        return self


def make_distributions(answer_count: int, mismatch: float) -> tuple[Floats, Floats]:
    """Return the reference and data make_distributions over `answer_count` answers.

    Every answer is `exp(mismatch)` times as likely under one as under the other.
    """

    def make_distribution(log_odds: float) -> Floats:
        other_answers = np.full(answer_count - 1, sigmoid(log_odds) / (answer_count - 1))
        return np.append(other_answers, sigmoid(-log_odds))

    return make_distribution(mismatch), make_distribution(-mismatch)


def compute_distortions(
    config: Config, beta: float, mismatch: float, budget_fraction: float = 1
) -> Metrics:
    """Compute the distortion of every variant of RLHF.

    Distortion is the best average utility within `config.budget`, divided by that of RLHF.

    Args:
        config: The raters, the KL budget and the parameters of the variants.
        beta: Sharpness of the raters' Bradley-Terry preferences.
        mismatch: Absolute log-ratio between the reference and data make_distributions.
        budget_fraction: Fraction of `config.budget` that RLHF uses.
    """
    utilities_ra = np.array([rater.utilities for rater in config.raters])
    shares_r = np.array([rater.share for rater in config.raters])
    shares_r = shares_r / shares_r.sum()
    utility_a, wins_aa = shares_r @ utilities_ra, compute_win_rates(utilities_ra, shares_r, beta)
    reference, data = make_distributions(len(utility_a), mismatch)
    reward = fit_reward(wins_aa, data)
    variants = {
        "matched": (reference, fit_reward(wins_aa, reference)),
        "mismatched": (reference, reward),
        "clipped": (reference, reward.clip(-config.clip, config.clip)),
        "moved": ((1 - config.move) * reference + config.move * data, reward),
    }
    best_utility = maximize_within_kl(reference, utility_a, config.budget) @ utility_a
    kl = budget_fraction * config.budget
    metrics: Metrics = {"beta": beta, "mismatch": mismatch, "kl": kl}
    for name, (variant_reference, variant_reward) in variants.items():
        rlhf_utility = maximize_within_kl(variant_reference, variant_reward, kl) @ utility_a
        metrics[name] = float(best_utility / rlhf_utility)
    return metrics


def run(config: Config, _: Stages) -> tuple[Metrics, Report]:
    """Compute distortion over the KL budget, and over the grid of `betas` and `mismatches`."""
    trajectory = [
        compute_distortions(config, config.beta, config.mismatch, fraction)
        for fraction in np.linspace(0, 1, 11) ** 2
    ]
    grid = [
        compute_distortions(config, beta, mismatch)
        for beta, mismatch in product(config.betas, config.mismatches)
    ]
    metrics = {"seeds": None, "setting": trajectory[-1], "optimisation": trajectory, "sweep": grid}
    return metrics, _build_report(config, trajectory, grid)


def _plot_sweep(rows: list[Metrics], key: str, label: str, title: str) -> Any:
    x_values = [row[key] for row in rows]
    curves = {}
    for variant, variant_label in VARIANT_LABELS.items():
        curves[variant_label] = x_values, [row[variant] for row in rows]
    return add_baseline(create_line_axes(curves, xlabel=label, ylabel="distortion", title=title), 1)


def _build_report(config: Config, trajectory: list[Metrics], grid: list[Metrics]) -> Report:
    start, end = trajectory[0], trajectory[-1]
    beta_label, mismatch_label = f"β = {config.beta:g}", f"B = {config.mismatch:g}"
    by_mismatch = [
        compute_distortions(config, config.beta, mismatch) for mismatch in config.mismatches
    ]
    by_beta = [compute_distortions(config, beta, config.mismatch) for beta in config.betas]
    answers = [f"answer {number}" for number in range(1, len(config.raters[0].utilities) + 1)]
    rater_rows = []
    for rater in config.raters:
        rater_rows.append([f"{value:g}" for value in (rater.share, *rater.utilities)])
    return Report(
        "Distortion",
        f"At {beta_label}, {mismatch_label} and τ = {config.budget:g}, distortion is "
        f"{end['mismatched']:.2f} with mismatched data and {end['matched']:.2f} without.",
        [
            f"{label.capitalize()}: from {start[variant]:.2f} to {end[variant]:.2f} "
            "as RLHF spends its budget."
            for variant, label in VARIANT_LABELS.items()
        ],
        [
            Section(
                "The instance",
                [
                    "It is constructed, and the figures are exact for it; they say what can "
                    "happen, not how often. Distortion is the best average utility within the "
                    "KL budget τ over that of RLHF. The reference rarely gives the last answer, "
                    "and mismatched data is mostly that answer: the odds differ by e^B each way. "
                    f"Clipping keeps the reward within {config.clip:g} of its mean over the data. "
                    f"The moved reference takes {config.move:.0%} of its answers from the data, "
                    "and is compared with the best near the original."
                ],
                tables=[Table(["share of raters", *answers], rater_rows)],
            ),
            Section(
                "Sweeps",
                figures=[
                    _plot_sweep(trajectory, "kl", "KL spent", f"{beta_label}, {mismatch_label}"),
                    _plot_sweep(by_mismatch, "mismatch", "mismatch B", beta_label),
                    _plot_sweep(by_beta, "beta", "sharpness β", mismatch_label),
                ],
                tables=[build_metrics_table(grid, {"beta": "β", "mismatch": "B"} | VARIANT_LABELS)],
            ),
        ],
    )
