"""RLHF with TRL's `RLOOTrainer`, whose optimum is π0·exp(r/λ)."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import RLOOConfig, RLOOTrainer

from expost.data.messages import Text, as_messages, get_content_text
from expost.errors import InputError
from expost.generator.backends.transformers.causal_model import CausalModel
from expost.rlhf import trl_setup
from expost.rlhf.config import RlhfConfig
from expost.rlhf.method import Objective
from expost.rlhf.shared_prompts import can_share_prompts
from expost.rlhf.trl_adapter import SharedPromptRlooTrainer


class RlooMethod:
    """Samples `samples_per_prompt` answers to each prompt, and reinforces the better ones."""

    # Of a quality from 0 to 1, among the answers to one prompt.
    reward_std = 0.25
    has_kl_feedback = True

    def __init__(
        self,
        model: CausalModel,
        objective: Objective,
        config: RlhfConfig,
        work_directory: Path,
        optimizers: tuple[Any, Any],
        max_prompt_length: int,
    ):
        self.model, self.objective = model, objective
        self.example_count, self.examples_per_step = len(objective.prompts), config.prompts_per_step
        trainer_class: Any = RLOOTrainer
        if can_share_prompts(model, config):
            trainer_class = partial(SharedPromptRlooTrainer, model, objective.sampling)
        self.trainer = trainer_class(
            model.network,
            self.compute_rewards,
            _build_rloo_config(objective, config, work_directory, max_prompt_length),
            self.build_dataset([0]),
            processing_class=model.tokenizer,
            optimizers=optimizers,
        )

    def build_dataset(self, indices: Sequence[int]) -> Dataset:
        """Return the prompts with `indices`, in that order."""
        prompts = {
            index: self._format_prompt(self.objective.prompts[index]) for index in set(indices)
        }

        # A transform, because Arrow would give every message the union of all messages' keys.
        # `datasets` hashes its closure, which therefore must not include `self` and the model.
        def add_prompts(batch: dict[str, list[int]]) -> dict[str, Any]:
            return {**batch, "prompt": [prompts[index] for index in batch["prompt_index"]]}

        return Dataset.from_dict({"prompt_index": indices}).with_transform(add_prompts)

    def _format_prompt(self, prompt: Text) -> Text:
        """Return `prompt` in the form that TRL tokenizes exactly as `encode_prompt` does."""
        messages = [
            message | {"content": get_content_text(message)} for message in as_messages(prompt)
        ]
        if self.model.tokenizer.chat_template:
            return messages
        return "\n\n".join(message["content"] for message in messages)

    def compute_rewards(
        self, prompt_index: list[int], completion_ids: list[list[int]], **_: Any
    ) -> list[float]:
        """Score the original prompts, and the text that a generator backend would return."""
        prompts = [self.objective.prompts[index] for index in prompt_index]
        return self.objective.reward(prompts, [self.model.decode(ids) for ids in completion_ids])

    def measure_step(self, logs: dict[str, float]) -> dict[str, float]:
        """Return the step's metrics. TRL logs KL per token, which is converted to per sequence."""
        token_count = logs["completions/mean_length"]
        return {"reward": logs["reward"], "kl": logs["kl"] * token_count, "tokens": token_count}


def _build_rloo_config(
    objective: Objective, config: RlhfConfig, work_directory: Path, max_prompt_length: int
) -> RLOOConfig:
    sampling = objective.sampling
    sample_count = config.prompts_per_step * config.samples_per_prompt
    microbatch_count = trl_setup.get_microbatch_count(config)
    if sample_count % microbatch_count:
        raise InputError(
            f"a step's {sample_count} samples can't be split evenly into {microbatch_count} "
            "microbatches (processes × gradient_accumulation). Change prompts_per_step."
        )
    return RLOOConfig(
        **trl_setup.build_preference_arguments(config, work_directory),
        # Any nonzero value makes TRL keep a reference. `Schedule` sets that of each step.
        beta=objective.penalty.price or 1.0,
        # Any other value of these moves the optimum away from π0·exp(r/λ).
        normalize_advantages=False,
        num_iterations=1,
        top_p=1.0,
        top_k=0,
        mask_truncated_completions=False,
        # TRL divides the logits of both models by this, so it tempers π0 too.
        temperature=sampling.temperature,
        max_completion_length=sampling.max_tokens,
        reward_clip_range=config.reward_clip,
        num_generations=config.samples_per_prompt,
        per_device_train_batch_size=sample_count // microbatch_count,
        shuffle_dataset=False,
        use_vllm=config.vllm,
        vllm_gpu_memory_utilization=config.vllm_memory_share,
        vllm_enable_sleep_mode=config.vllm_sleep,
        vllm_tensor_parallel_size=config.vllm_tensor_parallel_size,
        # By default, vLLM refuses to start unless its cache fits the model's whole context.
        vllm_max_model_length=max_prompt_length + (sampling.max_tokens or 0),
    )
