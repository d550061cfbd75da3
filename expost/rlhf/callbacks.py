"""A trainer callback that applies the schedule, and writes pickle-free checkpoints."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, set_seed

from expost.errors import GeneratorError
from expost.modeling.checkpoint import Checkpoint
from expost.rlhf.method import Method
from expost.rlhf.schedule import Schedule, compute_mean

log = logging.getLogger(__name__)


class CheckpointCallback(TrainerCallback):
    """Restores and saves the checkpoint, and sets each step's learning rate, KL price and seed.

    After a resume, TRL runs only the remaining steps and counts them from 0. This callback uses the
    global step, so that the result equals that of an uninterrupted run.
    """

    def __init__(self, checkpoint: Checkpoint, method: Method, schedule: Schedule):
        self.checkpoint, self.method, self.schedule = checkpoint, method, schedule
        self.trainer_state, _ = checkpoint.restore()
        self.history = self.trainer_state.history
        self.advance: Callable[[int], None] = lambda _: None
        if self.history:
            log.info("Resuming from step %d.", len(self.history))

    @property
    def is_finished(self) -> bool:
        """Whether the schedule has no more steps."""
        return len(self.history) >= self.schedule.get_total_steps(self.history)

    def set_step_seed(self) -> None:
        """Seed the random generators from the run's seed, the global step and the rank."""
        rank = self.method.trainer.args.process_index
        set_seed(hash((self.schedule.config.seed, len(self.history), rank)) % 2**32)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Set the random seed, the learning rate and the KL price for the global step."""
        self.set_step_seed()
        for group in self.checkpoint.optimizer.param_groups:
            group["lr"] = self.schedule.compute_learning_rate(self.history)
        self.method.trainer.beta = self.schedule.compute_kl_price(self.history)
        self._step_start_time = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """Record the step's metrics, and save a checkpoint every `checkpoint_steps` steps."""
        if "grad_norm" not in logs:
            return
        _check_finite(logs["grad_norm"])
        record = self.method.measure_step(logs)
        _check_finite(*record.values())
        record["lambda"] = self.method.trainer.beta
        record["seconds"] = time.perf_counter() - self._step_start_time
        self.history.append(record)
        self.trainer_state.step += 1
        self.advance(1)
        control.should_training_stop = self.is_finished
        checkpoint_steps = self.schedule.config.checkpoint_steps
        if len(self.history) % checkpoint_steps == 0:
            self.checkpoint.save(self.trainer_state, {}, args.process_index == 0)
            recent = self.history[-checkpoint_steps:]
            means = [compute_mean(recent, key) for key in ("reward", "kl")]
            log.info("Step %d: reward %.3f, sequence KL %.2f.", len(self.history), *means)


def _check_finite(*values: float) -> None:
    if not all(map(math.isfinite, values)):
        raise GeneratorError("training diverged. Lower learning_rate, or set dtype: float32.")
