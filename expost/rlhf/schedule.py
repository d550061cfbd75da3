"""The learning rate, KL price and length of a run, and the final scale of its update.

The first three are functions of the steps so far, so a resumed run needs no other state.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from expost.rlhf.config import KlPenalty, RlhfConfig

# Per step: `reward`, `kl` (of whole sequences), `tokens`, `lambda` and `seconds`.
History = Sequence[dict[str, float]]

MAX_WARMUP_STEPS = 10
# The reward has levelled off if a window's mean exceeds the previous one's by no more than this.
PLATEAU_REWARD_GAIN = 0.01
# A KL is on target within this relative error.
KL_TARGET_TOLERANCE = 0.25
# The proportional-integral controller of ln(price). Its input is the relative error of the KL.
# Higher gains oscillate, because the KL follows the price only after the momentum of Adam decays.
PROPORTIONAL_GAIN, INTEGRAL_GAIN = 0.25, 0.03
# The weight of the latest step in the exponential moving average of the KL.
KL_SMOOTHING = 0.25
# Bounds the integral term, so that it recovers quickly after an unreachable target.
MAX_INTEGRAL = 5.0
# The search for the update's scale stops within this relative error of the KL, or after this many
# measurements.
RESCALING_TOLERANCE, MAX_RESCALING_ROUNDS = 0.1, 8
# Extrapolating far past the trained weights would not approximate training at a lower price.
MAX_UPDATE_SCALE = 1.5
MIN_KL = 1e-6


def compute_mean(history: History, key: str) -> float:
    """Return the mean of the metric `key` over `history`."""
    return fmean(step[key] for step in history)


def get_final_steps(history: History) -> History:
    """Return the last tenth of `history`, which has at least one step."""
    return history[-max(1, len(history) // 10) :]


def find_update_scale(measure_kl: Callable[[float], float], target_kl: float) -> float:
    """Search from 1 for the scale at which `measure_kl` is `target_kl`, and return the best tried.

    KL is 0 at scale 0 and quadratic near it. Further out it may saturate or fall, so the search
    bisects wherever a quadratic step has not halved the error.
    """
    scale, low, high, previous_error = 1.0, 0.0, math.inf, math.inf
    errors: dict[float, float] = {}
    while scale not in errors and len(errors) < MAX_RESCALING_ROUNDS:
        kl = max(measure_kl(scale), MIN_KL)
        error = errors[scale] = abs(kl / target_kl - 1)
        if error <= RESCALING_TOLERANCE:
            break
        low, high = (low, scale) if kl > target_kl else (scale, high)
        scale = min(scale * math.sqrt(target_kl / kl), MAX_UPDATE_SCALE)
        if high < math.inf and (error > previous_error / 2 or not low < scale < high):
            scale = (low + high) / 2
        previous_error = error
    return min(errors, key=errors.__getitem__)


@dataclass(frozen=True)
class Schedule:
    """The schedule of one run.

    Attributes:
        config: Provides `steps` and `plateau_steps`.
        penalty: The fixed price, or the KL target.
        reward_std: The expected standard deviation of the reward, which sets the initial price.
        has_kl_feedback: Whether to adjust that price to the measured KL.
    """

    config: RlhfConfig
    penalty: KlPenalty
    reward_std: float
    has_kl_feedback: bool

    def compute_kl_price(self, history: History) -> float:
        """Return the KL price of the step after `history`."""
        target_kl = self.penalty.target_kl
        if target_kl is None:
            assert self.penalty.price
            return self.penalty.price
        smoothed_kl = error = integral = 0.0
        for step in history if self.has_kl_feedback else []:
            smoothed_kl += KL_SMOOTHING * (step["kl"] - smoothed_kl)
            error = min(max(smoothed_kl / target_kl - 1, -1), 1)
            integral = min(max(integral + INTEGRAL_GAIN * error, -MAX_INTEGRAL), MAX_INTEGRAL)
        # Tilting a normally distributed reward by exp(r/λ) gives a KL of (std/λ)²/2.
        initial_price = self.reward_std / math.sqrt(2 * target_kl)
        return initial_price * math.exp(PROPORTIONAL_GAIN * error + integral)

    def find_plateau_step(self, history: History) -> int | None:
        """Return the step count at which the reward levelled off, if it has."""
        window_size = self.config.plateau_steps
        if not window_size:
            return None
        last_check = min(len(history), self.config.steps - window_size)
        for end in range(2 * window_size, last_check + 1, window_size):
            previous = history[end - 2 * window_size : end - window_size]
            recent = history[end - window_size : end]
            gain = compute_mean(recent, "reward") - compute_mean(previous, "reward")
            if gain <= PLATEAU_REWARD_GAIN and self._has_reached_target(recent):
                return end
        return None

    def _has_reached_target(self, recent: History) -> bool:
        """Off target, the reward may be flat because learning is slow or the price is changing."""
        if self.penalty.target_kl is None:
            return True
        error = compute_mean(recent, "kl") / self.penalty.target_kl - 1
        # Without feedback, the KL does not return from above its target.
        return (abs(error) if self.has_kl_feedback else -error) <= KL_TARGET_TOLERANCE

    def get_total_steps(self, history: History) -> int:
        """Return the length of the run: `steps`, or one window past the plateau."""
        plateau_step = self.find_plateau_step(history)
        if plateau_step is None:
            return self.config.steps
        return plateau_step + (self.config.plateau_steps or 0)

    def compute_learning_rate(self, history: History) -> float:
        """Warm up, hold, then decay linearly to 0, which averages out the final gradient noise."""
        step, total_steps = len(history), self.get_total_steps(history)
        warmup_steps = min(self.config.steps // 10, MAX_WARMUP_STEPS)
        decay_steps = self.config.plateau_steps or total_steps / 2
        factor = min((step + 1) / (warmup_steps + 1), 1, (total_steps - step) / decay_steps)
        return self.config.effective_learning_rate * factor
