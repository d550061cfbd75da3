"""Measure the reward and KL of a model in training, and rescale its update to a target KL."""

import math
import random
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from expost.generator.backends.transformers.causal_model import CausalModel
from expost.generator.likelihood import (
    BATCH_COMPLETION_TOKENS,
    compute_completion_logits,
    sum_by_row,
)
from expost.modeling.checkpoint import Tensors
from expost.rlhf.method import Objective
from expost.rlhf.schedule import find_update_scale
from expost.rlhf.shared_prompts import sample_completions

MAX_BATCH_SIZE = 32
RESCALING_SAMPLE_COUNT = 96


@dataclass
class Sampler:
    """Samples from the model that `trainer` trains. Every rank must make the same calls."""

    model: CausalModel
    trainer: Any
    objective: Objective
    shares_prompts: bool

    @torch.no_grad()
    def measure(self, sample_count: int) -> dict[str, float]:
        """Return the mean `reward`, `kl` and `tokens` of answers to random prompts.

        The caller seeds `random` and torch differently in each process.
        """
        accelerator, model = self.trainer.accelerator, self.model
        local_count = math.ceil(sample_count / accelerator.num_processes)
        prompts = random.choices(self.objective.prompts, k=local_count)
        prompt_ids = [model.encode_prompt(text, self.objective.sampling)[0] for text in prompts]
        model.network.eval()
        with accelerator.autocast():
            completion_ids, kl_values = [], []
            for start in range(0, local_count, MAX_BATCH_SIZE):
                batch = prompt_ids[start : start + MAX_BATCH_SIZE]
                completion_ids += self._generate(batch)
                kl_values += self._compute_kl(batch, completion_ids[start:])
        model.network.train()
        # FSDP keeps some gathered weights after a forward pass, which an update would not reach.
        for module in model.network.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        rewards = self.objective.reward(prompts, [model.decode(ids) for ids in completion_ids])
        values = torch.tensor([rewards, kl_values, [len(ids) for ids in completion_ids]])
        means = accelerator.reduce(values.mean(1).to(accelerator.device), "mean")
        return dict(zip(("reward", "kl", "tokens"), means.tolist(), strict=True))

    def _generate(self, prompt_ids: list[list[int]]) -> list[list[int]]:
        sampling, end_tokens = self.objective.sampling, sorted(self.model.end_tokens - {None})
        if self.shares_prompts:
            return sample_completions(self.model, prompt_ids, sampling)
        padded = pad_sequence([torch.tensor(ids) for ids in prompt_ids], True, -1, "left")
        padded = padded.to(self.trainer.accelerator.device)
        # The neutral values override those in the model's own generation config.
        generation_config = GenerationConfig(
            do_sample=True,
            temperature=sampling.temperature,
            top_k=0,
            top_p=1.0,
            min_p=0.0,
            repetition_penalty=1.0,
            max_new_tokens=sampling.max_tokens,
            eos_token_id=end_tokens,
            pad_token_id=end_tokens[0],
            use_cache=True,
            disable_compile=True,
        )
        ids = self.model.network.generate(
            input_ids=padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            generation_config=generation_config,
        )
        completions = []
        for row in ids[:, padded.shape[1] :].tolist():
            ends = (index + 1 for index, token in enumerate(row) if token in end_tokens)
            completions.append(row[: next(ends, len(row))])
        return completions

    def _compute_kl(
        self, prompt_ids: list[list[int]], completion_ids: list[list[int]]
    ) -> list[float]:
        """Return, per completion, the sum of the exact KL from the reference at each token."""
        network, reference = self.model.network, self.trainer.ref_model
        max_length = max(map(len, completion_ids))
        batch_size = max(BATCH_COMPLETION_TOKENS // max_length, 1) if self.shares_prompts else 1
        kl_values = []
        for start in range(0, len(prompt_ids), batch_size):
            prompts = prompt_ids[start : start + batch_size]
            completions = completion_ids[start : start + batch_size]
            log_probs_tv = self._compute_log_probs(network, prompts, completions)
            with nullcontext() if reference else network.disable_adapter():
                reference_tv = self._compute_log_probs(reference or network, prompts, completions)
            kl_t = (log_probs_tv.exp() * (log_probs_tv - reference_tv)).sum(1)
            kl_values += sum_by_row(kl_t, completions)
        return kl_values

    def _compute_log_probs(
        self, network: Any, prompts: list[list[int]], completions: list[list[int]]
    ) -> torch.Tensor:
        if self.shares_prompts:
            logits_tv = compute_completion_logits(network, prompts, completions)
        else:
            # One forward pass per completion, so that every rank makes equally many.
            (prompt,), (completion,) = prompts, completions
            ids = torch.tensor([prompt + completion[:-1]]).to(self.trainer.accelerator.device)
            output = network(input_ids=ids, logits_to_keep=len(completion), use_cache=False)
            logits_tv = output.logits[0].float()
        return (logits_tv / self.objective.sampling.temperature).log_softmax(1)


@torch.no_grad()
def rescale_update(
    sampler: Sampler, parameters: Tensors, initial_weights: Tensors, target_kl: float
) -> float:
    """Scale the change of `parameters` from `initial_weights` until the KL is `target_kl`.

    To first order, scaling the update by s turns π0·exp(r/λ) into the optimum for λ/s.

    Returns:
        The scale that `find_update_scale` chose.
    """
    current_scale = 1.0

    def set_scale(scale: float) -> None:
        nonlocal current_scale
        for name, parameter in parameters.items():
            parameter.lerp_(initial_weights[name], 1 - scale / current_scale)
        current_scale = scale

    def measure_kl(scale: float) -> float:
        set_scale(scale)
        return sampler.measure(RESCALING_SAMPLE_COUNT)["kl"]

    set_scale(find_update_scale(measure_kl, target_kl))
    return current_scale
