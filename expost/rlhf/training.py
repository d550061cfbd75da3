"""One run of RLHF or DPO, which resumes from its checkpoint."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from expost.errors import InputError
from expost.generator.backends.transformers.causal_model import CausalModel
from expost.modeling.checkpoint import Checkpoint
from expost.modeling.devices import translate_oom_error
from expost.rlhf import trl_setup
from expost.rlhf.callbacks import CheckpointCallback
from expost.rlhf.config import RlhfConfig
from expost.rlhf.dpo import DpoMethod
from expost.rlhf.measurement import Sampler, rescale_update
from expost.rlhf.method import Method, Objective
from expost.rlhf.rloo import RlooMethod
from expost.rlhf.schedule import History, Schedule
from expost.rlhf.shared_prompts import can_share_prompts
from expost.utils.progress import open_progress_bar


@dataclass
class TrainingResult:
    """The outcome of a run.

    Attributes:
        history: The metrics of every step.
        plateau_step: The step count at which the reward levelled off, if that was detected.
        update_scale: The factor by which the update was scaled to reach a target KL, or 1.
        seconds: The time of all steps, and of the rescaling.
        save: Saves the model in a directory. Only the main process may call it.
    """

    history: History
    plateau_step: int | None
    update_scale: float
    seconds: float
    save: Callable[[Path], None]


@translate_oom_error(
    "In --config, raise gradient_accumulation, or set gradient_checkpointing or shard."
)
def train(
    model_name: str, objective: Objective, config: RlhfConfig, work_directory: Path, job_digest: str
) -> TrainingResult:
    """Train a generator with RLOO, or with DPO if `objective` has pairs.

    Args:
        model_name: The initial model. At the sampling temperature, it is also the reference π0.
        objective: What to optimise. Its prompts or pairs are reshuffled every epoch.
        config: The training hyperparameters.
        work_directory: Holds the checkpoint.
        job_digest: Identifies the run. A checkpoint with another digest is rejected.

    Raises:
        InputError: If a prompt is too long, the batch does not divide evenly, or the GPU runs out
            of memory.
        GeneratorError: If training diverges.
    """
    model = trl_setup.load_for_training(model_name, config)
    max_prompt_length = _check_prompt_lengths(model, objective)
    parameters = trl_setup.get_trainable_parameters(model.network)
    target_kl, initial_weights = objective.penalty.target_kl, {}
    if target_kl:
        initial_weights = {name: tensor.detach().clone() for name, tensor in parameters.items()}
    optimizer = torch.optim.AdamW(
        parameters.values(), config.effective_learning_rate, (0.9, 0.99), weight_decay=0
    )
    optimizers = optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    arguments = model, objective, config, work_directory, optimizers
    method: Method = (
        DpoMethod(*arguments) if objective.pairs else RlooMethod(*arguments, max_prompt_length)
    )
    schedule = Schedule(config, objective.penalty, method.reward_std, method.has_kl_feedback)
    checkpoint = Checkpoint(work_directory / "state.safetensors", job_digest, parameters, optimizer)
    # The callback restores the checkpoint, so it must be created after the trainer: TRL treats an
    # adapter that is nonzero at construction as part of the reference model.
    callback = CheckpointCallback(checkpoint, method, schedule)
    if not callback.is_finished:
        name, symbol = ("DPO", "β") if objective.pairs else ("RLHF", "λ")
        label = f"{name} {objective.penalty.format_label(symbol)}"
        _run_remaining_steps(method, callback, config, label)
    update_scale, seconds = 1.0, sum(step["seconds"] for step in callback.history)
    if target_kl:
        start_time = time.perf_counter()
        callback.set_step_seed()
        sampler = Sampler(model, method.trainer, objective, can_share_prompts(model, config))
        update_scale = rescale_update(sampler, parameters, initial_weights, target_kl)
        seconds += time.perf_counter() - start_time
    weights = trl_setup.gather_weights(parameters)
    return TrainingResult(
        callback.history,
        schedule.find_plateau_step(callback.history),
        update_scale,
        seconds,
        partial(trl_setup.save_merged_model, model_name, weights, config),
    )


def _run_remaining_steps(
    method: Method, callback: CheckpointCallback, config: RlhfConfig, label: str
) -> None:
    trainer, completed_steps = method.trainer, len(callback.history)
    indices = itertools.islice(
        _cycle_shuffled_indices(method.example_count, config.seed),
        completed_steps * method.examples_per_step,
        config.steps * method.examples_per_step,
    )
    trainer.train_dataset = method.build_dataset(list(indices))
    trainer.args.max_steps = config.steps - completed_steps
    trainer.add_callback(callback)
    is_main = trainer.accelerator.is_main_process
    with open_progress_bar(label, config.steps, completed_steps, is_main) as advance:
        callback.advance = advance
        trl_setup.run_trainer(trainer)


def _check_prompt_lengths(model: CausalModel, objective: Objective) -> int:
    """Check that `max_tokens` fit after every prompt, and return the longest prompt's length."""
    sampling, max_length = objective.sampling, 0
    for number, prompt in enumerate(objective.prompts, 1):
        ids, token_budget = model.encode_prompt(prompt, sampling)
        if token_budget != sampling.max_tokens:
            raise InputError(
                f"prompt {number} has {len(ids):,} tokens, so only {token_budget:,} more fit in "
                f"the context, but max_tokens={sampling.max_tokens}. "
                "Lower max_tokens, or remove the prompt."
            )
        max_length = max(max_length, len(ids))
    return max_length


def _cycle_shuffled_indices(count: int, seed: int) -> Iterator[int]:
    rng = random.Random(seed)
    while True:
        yield from rng.sample(range(count), count)
