"""Supervised fine-tuning on the completions in the preference data, before RLHF."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from expost.data.messages import get_completion_text
from expost.data.records import Row
from expost.errors import InputError
from expost.generator.backends.transformers.causal_model import CausalModel
from expost.generator.base import Sampling
from expost.rlhf import trl_setup
from expost.rlhf.config import RlhfConfig
from expost.utils.files import create_atomic_directory

log = logging.getLogger(__name__)

BATCH_SIZE = 8


def fine_tune(
    model_name: str, rows: Sequence[Row], config: RlhfConfig, output_directory: Path
) -> None:
    """Fine-tune `model_name` on `rows`, and save the result in `output_directory`.

    Labels are ignored, because the goal is to match the scorer's training distribution.
    """
    model = trl_setup.load_for_training(model_name, config)
    parameters = trl_setup.get_trainable_parameters(model.network)
    log.info("Fine-tuning on %d answers.", len(rows))
    arguments = trl_setup.build_common_arguments(
        config.model_copy(update={"report_to": []}), output_directory.parent
    )
    trainer = SFTTrainer(
        model.network,
        SFTConfig(
            **arguments,
            num_train_epochs=config.fine_tune_epochs,
            per_device_train_batch_size=max(1, BATCH_SIZE // config.gradient_accumulation),
            max_length=None,
            logging_strategy="no",
            dataset_kwargs={"skip_prepare_dataset": True},
        ),
        train_dataset=Dataset.from_list([_encode_example(model, row) for row in rows]),
        processing_class=model.tokenizer,
    )
    start_time = time.perf_counter()
    trl_setup.run_trainer(trainer)
    weights = trl_setup.gather_weights(parameters)
    if trainer.accelerator.is_main_process:
        with create_atomic_directory(output_directory, trl_setup.MODEL_FILE_PATTERNS) as directory:
            trl_setup.save_merged_model(model_name, weights, config, directory)
            (directory / "seconds").write_text(str(time.perf_counter() - start_time))
    trainer.accelerator.wait_for_everyone()


def _encode_example(model: CausalModel, row: Row) -> dict[str, list[int]]:
    prompt_ids, token_budget = model.encode_prompt(row.prompt, Sampling(max_tokens=None))
    text = get_completion_text(row.completion)
    completion_ids = model.encode_completion(text, row.finish_reason != "length")
    if len(completion_ids) > token_budget:
        raise InputError(
            f"fine_tune_on: the completion {text[:40]!r} has {len(completion_ids):,} tokens, "
            f"but only {token_budget:,} fit in the model's context."
        )
    return {
        "input_ids": prompt_ids + completion_ids,
        "labels": [-100] * len(prompt_ids) + completion_ids,
    }
