"""The training loop. A step sees the same examples however many processes share it."""

import logging
import math
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DistributedType

from expost.errors import ScorerError
from expost.modeling.checkpoint import Checkpoint, Tensors, gather_full_tensor
from expost.scorer.model.scorer_model import Logits, ScorerModel, is_causal
from expost.scorer.training.config import TrainConfig
from expost.scorer.training.dataset import (
    Example,
    PromptGroup,
    flatten_groups,
    get_candidates,
    make_epoch_batches,
    split_evenly,
)
from expost.scorer.training.losses import compute_total_loss, get_windows, min_pool_windows
from expost.scorer.training.optimizer import (
    compute_max_microbatch_tokens,
    get_layers,
    make_optimizer,
    select_trainable_parameters,
)
from expost.stats.arrays import sigmoid
from expost.stats.logistic import fit_logistic
from expost.stats.metrics import compute_log_loss
from expost.utils.progress import open_progress_bar

log = logging.getLogger(__name__)

MAX_GRADIENT_NORM = 1.0


class Trainer:
    """Trains a scorer model on one process, or on several with DDP or FSDP.

    Args:
        network: The model. Its trainable parameters are selected here.
        config: The training settings.
        accelerator: Provides the device and the process group.
        dtype: The precision of the forward pass.
    """

    def __init__(
        self,
        network: ScorerModel,
        config: TrainConfig,
        accelerator: Accelerator,
        dtype: torch.dtype,
    ):
        self.config, self.accelerator, self.dtype = config, accelerator, dtype
        self.packed = network.packed
        self.group_size = config.candidates_per_prompt if self.packed else None
        self.sharded = accelerator.num_processes > 1 and (
            config.shard or accelerator.distributed_type == DistributedType.FSDP
        )
        network.compute_dtype = dtype
        if not self.packed and accelerator.device.type == "cpu" and dtype != torch.float32:
            # The fused kernel's backward pass is several times slower there.
            network.model.set_attn_implementation("eager")
        select_trainable_parameters(network.model, config)
        self.network = self._shard_model(network) if self.sharded else accelerator.prepare(network)
        model = network.model
        self.parameters = {
            name: value for name, value in model.named_parameters() if value.requires_grad
        }
        self.optimizer = make_optimizer(model, config, is_causal(model))
        local_limit = compute_max_microbatch_tokens(model, config)
        limits = accelerator.gather(torch.tensor([local_limit], device=accelerator.device))
        self._max_microbatch_tokens = int(limits.min())
        self._peak_learning_rates = [group["lr"] for group in self.optimizer.param_groups]

    def _shard_model(self, network: ScorerModel) -> ScorerModel:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.accelerator.device.type, (self.accelerator.num_processes,))
        for module in [*get_layers(network.model), network]:
            fully_shard(module, mesh=mesh)
        return network

    def fit(
        self, train: list[Example], held_out: list[Example], checkpoint_path: Path, job_digest: str
    ) -> Tensors:
        """Train, or resume training from a checkpoint.

        Args:
            train: The training examples.
            held_out: The examples whose loss selects the best epoch.
            checkpoint_path: The checkpoint file to restore and to write.
            job_digest: Identifies the data and settings. A checkpoint must have the same digest.

        Returns:
            The trainable weights after the best epoch.

        Raises:
            InputError: If the checkpoint belongs to another job.
            ScorerError: If the loss is not finite.
        """
        config = self.config
        checkpoint = Checkpoint(checkpoint_path, job_digest, self.parameters, self.optimizer)
        progress, best_weights = checkpoint.restore()
        if progress.step:
            log.info("Resuming from step %d.", progress.step)
        steps_per_epoch = math.ceil(len(train) / config.batch_size)
        step_count = steps_per_epoch * config.epochs
        saved_at, is_main = time.monotonic(), self.accelerator.is_main_process
        with open_progress_bar("Training", step_count, progress.step, is_main) as advance:
            for epoch in range(progress.step // steps_per_epoch + 1, config.epochs + 1):
                batches = make_epoch_batches(
                    train, config.batch_size, self.group_size, f"{config.seed}/{epoch}"
                )
                for batch in batches[progress.step % steps_per_epoch :]:
                    if self._any_rank(time.monotonic() - saved_at >= config.checkpoint_seconds):
                        checkpoint.save(progress, best_weights, is_main)
                        saved_at = time.monotonic()
                    loss = self._run_step(batch, progress.step, step_count)
                    progress.step += 1
                    self.accelerator.log({"loss": loss}, progress.step)
                    advance(1)
                held_out_loss = self._compute_held_out_loss(held_out) if config.epochs > 1 else 0.0
                if config.epochs > 1:
                    log.info("Epoch %d: held-out log loss %.4f.", epoch, held_out_loss)
                    self.accelerator.log({"held_out_loss": held_out_loss}, progress.step)
                if held_out_loss < progress.best_loss:
                    progress.best_loss, progress.best_epoch = held_out_loss, epoch
                    best_weights = {
                        name: gather_full_tensor(value) for name, value in self.parameters.items()
                    }
                elif epoch - progress.best_epoch >= config.patience:
                    log.info("Stopping early; epoch %d was the best.", progress.best_epoch)
                    break
        return best_weights

    def _any_rank(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank."""
        flags = torch.tensor(float(flag), device=self.accelerator.device)
        return bool(self.accelerator.reduce(flags, "sum") > 0)

    def _split_local_microbatches(
        self, batch: list[PromptGroup]
    ) -> list[tuple[list[PromptGroup], bool]]:
        """Split `batch` into this rank's microbatches, as `(groups, is_real_batch)`.

        Every rank must run the same number of forward passes, so an empty microbatch is replaced
        by one whose loss is multiplied by 0.
        """
        accelerator = self.accelerator
        windows = get_windows(flatten_groups(batch))
        token_count = sum(len(window.ids) for window in windows)
        if self.packed:
            contexts = {tuple(window.ids[: window.start]) for window in windows}
            token_count += sum(map(len, contexts)) - sum(window.start for window in windows)
        process_count = accelerator.num_processes
        required_count = math.ceil(token_count / self._max_microbatch_tokens / process_count)
        microbatch_count = max(self.config.gradient_accumulation, required_count)
        local_groups = split_evenly(batch, process_count)[accelerator.process_index]
        return [
            (microbatch or batch[:1], bool(microbatch))
            for microbatch in split_evenly(local_groups, microbatch_count)
        ]

    def _forward(self, groups: list[PromptGroup]) -> Logits:
        is_mixed = self.dtype != torch.float32
        with torch.autocast(
            self.accelerator.device.type, self.dtype if is_mixed else None, is_mixed
        ):
            return self.network(get_windows(flatten_groups(groups)))

    def _run_step(self, batch: list[PromptGroup], step: int, step_count: int) -> float:
        """Run one optimizer step on `batch`, and return this rank's mean loss."""
        self.network.train()
        torch.manual_seed(hash((self.config.seed, step, self.accelerator.process_index)))
        microbatches = self._split_local_microbatches(batch)
        # Gradients are averaged over processes.
        scale = self.accelerator.num_processes / sum(map(len, batch))
        mean_loss = 0.0
        for index, (microbatch, is_real_batch) in enumerate(microbatches, 1):
            should_sync = index == len(microbatches) or self.sharded
            with nullcontext() if should_sync else self.accelerator.no_sync(self.network):
                loss = (
                    compute_total_loss(self._forward(microbatch), microbatch, self.config)
                    * scale
                    * is_real_batch
                )
                loss.backward()
            mean_loss += loss.item()
        if not math.isfinite(mean_loss):
            raise ScorerError("training diverged. Lower learning_rate, or set dtype: float32.")
        warmup = self.config.warmup_share * step_count
        factor = min((step + 1) / (warmup + 1), (step_count - step) / (step_count - warmup))
        for group, peak in zip(self.optimizer.param_groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak * factor
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), MAX_GRADIENT_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return mean_loss

    @torch.no_grad()
    def _compute_held_out_loss(self, examples: list[Example]) -> float:
        """Return the log loss after Platt scaling, since calibration corrects overconfidence."""
        self.network.eval()
        examples = [example for example in examples if not np.isnan(example.labels).all()]
        results = []
        for batch in make_epoch_batches(
            examples, self.config.batch_size, self.group_size, "held out"
        ):
            for microbatch, is_real_batch in self._split_local_microbatches(batch):
                local_examples = flatten_groups(microbatch)
                candidates = get_candidates(local_examples)
                logits_nc = min_pool_windows(self._forward(microbatch).final, candidates)
                labels_nc = logits_nc.new_tensor(
                    [row for example in local_examples for row in example.labels]
                )
                results.append(
                    torch.stack([logits_nc, labels_nc if is_real_batch else labels_nc * math.nan])
                )
        local_n2c = torch.cat(results, dim=1).transpose(0, 1).contiguous()
        padded = self.accelerator.pad_across_processes(local_n2c, pad_index=math.nan)
        losses = []
        for logits, labels in self.accelerator.gather(padded).double().cpu().numpy().T:
            if (has_label := ~np.isnan(labels)).any():
                features = np.column_stack([logits[has_label], np.ones(has_label.sum())])
                weights = fit_logistic(features, labels[has_label], np.array([1.0, 0.0]))
                losses.append(compute_log_loss(sigmoid(features @ weights), labels[has_label]))
        return float(np.mean(losses))
