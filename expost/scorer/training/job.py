"""One training job, on one process or several."""

import hashlib
import logging
import shutil
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState

from expost.errors import InputError
from expost.modeling.devices import choose_dtype, translate_oom_error
from expost.scorer.calibration import fit, report
from expost.scorer.calibration.finish import finish_scorer
from expost.scorer.calibration.rows import select_full_context_rows
from expost.scorer.manifest import OWN_FILES, Head, Manifest
from expost.scorer.model.backbone import Backbone, create_backbone
from expost.scorer.model.context_length import compute_max_training_length
from expost.scorer.splits import Splits, get_labelled_rows
from expost.scorer.storage import open_model, write_model
from expost.scorer.tokenization import Renderer, TruncationStats
from expost.scorer.training.config import CPU_BACKBONE, GPU_BACKBONE, TrainConfig, get_class_weights
from expost.scorer.training.dataset import make_examples
from expost.scorer.training.optimizer import merge_adapters, select_trainable_parameters
from expost.scorer.training.trainer import Trainer
from expost.utils.files import create_atomic_directory

log = logging.getLogger(__name__)

# A job may resume with other values of these.
EXECUTION_SETTINGS = {
    "gradient_accumulation",
    "gradient_checkpointing",
    "shard",
    "checkpoint_seconds",
    "report_to",
}


@translate_oom_error("In --config, set gradient_checkpointing or lora_rank, or lower max_length.")
def run_job(splits: Splits, out: Path, config: TrainConfig) -> report.Summary | None:
    """Train on `splits`, calibrate, and save the scorer to `out`.

    Returns:
        The test summary on the main process, and None on the others.
    """
    out = out.resolve()
    accelerator = _start_accelerator(config, out)
    default_backbone = CPU_BACKBONE if accelerator.device.type == "cpu" else GPU_BACKBONE
    config = config.model_copy(update={"backbone": config.backbone or default_backbone})
    dtype = choose_dtype(config.dtype, accelerator.device)
    checkpoint_directory = out.with_name(out.name + ".checkpoint")

    def initialise_backbone(max_length: int | None) -> Backbone:
        torch.manual_seed(config.seed)
        # Trainable weights need float32. With unsharded LoRA on a GPU, frozen weights use `dtype`.
        use_low_precision = (
            config.lora_rank and not config.shard and accelerator.device.type != "cpu"
        )
        return create_backbone(
            str(config.backbone),
            splits.criteria,
            max_length,
            dtype if use_low_precision else torch.float32,
        )

    backbone, truncation_stats = initialise_backbone(config.max_length), TruncationStats()
    if config.max_length is None:
        _limit_length_to_training_memory(backbone, splits, config, accelerator)
    train, held_out = (
        make_examples(items, splits, backbone.renderer, truncation_stats)
        for items in (splits.train, splits.calibration)
    )
    if truncation_stats:
        log.warning("%s", truncation_stats)
    digest = hashlib.sha256(config.model_dump_json(exclude=EXECUTION_SETTINGS).encode())
    for item in splits.train + splits.calibration:
        digest.update(repr(item).encode())
    trainer = Trainer(backbone.network, config, accelerator, dtype)
    weights = trainer.fit(
        train, held_out, checkpoint_directory / "state.safetensors", digest.hexdigest()
    )
    is_main, sharded = accelerator.is_main_process, trainer.sharded
    del trainer
    accelerator.end_training()
    if not is_main:
        return None
    if sharded:
        backbone = initialise_backbone(backbone.renderer.max_length)
        select_trainable_parameters(backbone.network.model, config)
    backbone.network.model.load_state_dict(weights, strict=False)
    merge_adapters(backbone.network.model)
    summary = _calibrate_and_save(backbone, splits, out, config)
    shutil.rmtree(checkpoint_directory, ignore_errors=True)
    return summary


def _limit_length_to_training_memory(
    backbone: Backbone, splits: Splits, config: TrainConfig, accelerator: Accelerator
) -> None:
    """Lower the default `max_length` if a row is too long for a backward pass."""
    network, renderer = backbone.network, backbone.renderer
    training_length = compute_max_training_length(
        network.model, config, renderer.max_length, network.packed
    )
    # Every rank must render the same examples, so the rank with the least memory decides.
    local_lengths = torch.tensor([[renderer.max_length, training_length]])
    lengths = accelerator.gather(local_lengths.to(accelerator.device))
    max_length, training_length = lengths.min(dim=0).values.tolist()
    if training_length < max_length:
        examples = make_examples(
            splits.train + splits.calibration, splits, renderer, TruncationStats()
        )
        if any(example.length > training_length for example in examples):
            max_length = training_length
            log.warning(
                "max_length is %d, since training on longer rows may not fit in memory. "
                "To raise it, set gradient_checkpointing or max_length in --config.",
                max_length,
            )
    tokenizer = backbone.tokenizer.backend_tokenizer
    backbone.renderer = Renderer(tokenizer, renderer.template, max_length)


def _start_accelerator(config: TrainConfig, out: Path) -> Accelerator:
    # An earlier trainer in this process, such as RLHF's, leaves its precision in global state.
    AcceleratorState._reset_state()
    try:
        accelerator = Accelerator(
            # The trainer casts for itself, since it also runs sharded models.
            mixed_precision="no",
            log_with=config.report_to or None,
            project_dir=out.with_name(out.name + ".logs"),
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
        )
    except ValueError as error:
        raise InputError(f"report_to: {error}") from None
    if len(accelerator.log_with) < len(config.report_to):
        raise InputError(f"report_to: install {' and '.join(config.report_to)} first.")
    accelerator.init_trackers(
        "expost", {key: str(value) for key, value in config.model_dump().items()}
    )
    return accelerator


def _calibrate_and_save(
    backbone: Backbone, splits: Splits, out: Path, config: TrainConfig
) -> report.Summary:
    manifest = Manifest(
        backbone=str(config.backbone),
        meaning="weighted" if get_class_weights(config) else splits.meaning,
        criteria={name: Head() for name in splits.criteria},
        template=backbone.renderer.template,
        max_length=backbone.renderer.max_length,
        packed=backbone.network.packed,
        training=config.model_dump(),
    )
    held_out = get_labelled_rows(splits.calibration, splits.criteria, splits.meaning)
    with create_atomic_directory(out, OWN_FILES) as directory:
        write_model(backbone.network.model, backbone.tokenizer, directory)
        backbone.network.to("meta")
        # Calibrate and test what was saved, run as it will be served.
        scorer = open_model(directory, manifest, config.dtype)
        fit.set_base_rates(scorer, held_out)
        if manifest.meaning != "weighted":
            held_out = select_full_context_rows(scorer, held_out, "calibration")
            fit.calibrate_heads(scorer, held_out, scorer.score_rows(held_out, raw=True))
            if backbone.network.is_causal and config.prefix_weight:
                fit.calibrate_prefixes(scorer, held_out)
        return finish_scorer(scorer, held_out, splits, directory)
