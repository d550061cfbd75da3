"""Runs RLHF or DPO on a scorer's reward, and saves the generator with a record of the run."""

import importlib.util
import json
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from expost.data.messages import Text
from expost.data.reading import read_candidates
from expost.data.records import Row
from expost.errors import GeneratorError, InputError, make_missing_extra_error
from expost.generator import Sampling, is_url
from expost.generator.backends.vllm_engine import configure_vllm_environment
from expost.generator.factory import is_function_spec
from expost.reporting.results import compute_digest, get_model_stamp, to_json
from expost.rlhf.config import EXECUTION_SETTINGS, KlPenalty, RlhfConfig
from expost.rlhf.rewards import SpuriousReward, make_reward_function
from expost.rlhf.schedule import compute_mean, get_final_steps
from expost.router.offline.rows import flatten_groups
from expost.router.policy.config import Policy
from expost.scorer.manifest import Manifest
from expost.utils.files import check_replaceable, create_atomic_directory, write_text
from expost.utils.settings import StrictModel

RECORD_FILENAME = "expost_rlhf.json"
FORMAT_VERSION = 1


class RlhfJob(StrictModel):
    """All inputs of one run, serializable for a subprocess.

    Attributes:
        kl_price: A fixed λ, or DPO's β.
        best_of: Replaces `kl_price` by one that is adjusted to reach the KL of best of this many.
        pairs: (chosen, rejected) rows. If there are any, the method is DPO.
    """

    generator: str
    scorer: str
    prompts: list[Text] = Field(min_length=1)
    weights: dict[str, float] | None = None
    spurious: SpuriousReward | None = None
    sampling: Sampling = Sampling()
    config: RlhfConfig = RlhfConfig()
    kl_price: float | None = Field(default=None, gt=0)
    best_of: int | None = Field(default=None, ge=2)
    pairs: list[tuple[Row, Row]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if importlib.util.find_spec("trl") is None:
            raise make_missing_extra_error("trl")
        if self.config.vllm and importlib.util.find_spec("vllm") is None:
            raise make_missing_extra_error("vllm")
        if (self.kl_price is None) == (self.best_of is None):
            raise ValueError("give exactly one of kl_price and best_of")
        if not is_transformers_model(self.generator):
            raise ValueError(
                "RLHF trains weights, so the generator must be a model or its directory"
            )
        sampling = self.sampling
        if sampling.is_greedy or sampling.top_k or sampling.top_p < 1 or sampling.extra:
            raise ValueError("RLHF samples with a temperature above 0, and no top_k or top_p")
        if sampling.max_tokens is None:
            raise ValueError("RLHF needs max_tokens")
        manifest = Manifest.read(self.scorer)
        Policy(weights=self.weights).check_scorer(list(manifest.criteria), manifest.meaning)
        return self

    @property
    def penalty(self) -> KlPenalty:
        """The fixed KL price, or the KL target."""
        return KlPenalty(self.kl_price, self.best_of)

    @cached_property
    def key(self) -> str:
        """A digest of every input that affects the result."""
        excluded = {"lambdas", "match_best_of", "plateau_steps", "fine_tune_on"}
        # These are hashed only if one is set, so that the keys of stored runs stay valid.
        optional_inputs = [self.best_of, self.config.plateau_steps, self.pairs]
        return compute_digest(
            get_model_stamp(self.generator),
            Manifest.read(self.scorer).fingerprint,
            self.prompts,
            self.weights,
            self.spurious and self.spurious.definition,
            self.sampling.model_dump(include={"temperature", "max_tokens"}),
            self.config.model_dump(exclude=excluded | EXECUTION_SETTINGS),
            self._read_fine_tuning_rows(),
            self.kl_price,
            *(optional_inputs if any(optional_inputs) else []),
        )

    def run(self, output_directory: Path, work_directory: Path) -> dict[str, Any]:
        """Train in this process, save the generator in `output_directory`, and return the record.

        A finished run with the same `key` is reused. An interrupted run resumes from its checkpoint
        in `work_directory`.
        """
        key = self.key
        if finished_record := read_finished_record(output_directory, key):
            return finished_record
        if self.config.vllm:
            # Before TRL is imported, since that imports vLLM.
            configure_vllm_environment()
        from expost.rlhf import training, trl_setup
        from expost.rlhf.method import Objective

        distributed_state = trl_setup.get_distributed_state()
        initial_model, fine_tuning_seconds = self._prepare_initial_model(work_directory)
        reward = make_reward_function(self.scorer, Policy(weights=self.weights))
        if self.spurious:
            reward = self.spurious.wrap(reward)
        objective = Objective(self.prompts, reward, self.penalty, self.sampling, self.pairs)
        result = training.train(initial_model, objective, self.config, work_directory / key, key)
        seconds = fine_tuning_seconds + result.seconds
        final_price = compute_mean(get_final_steps(result.history), "lambda") if self.best_of else 0
        record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "key": key,
            "method": "dpo" if self.pairs else "rloo",
            "lambda": self.kl_price or final_price / result.update_scale,
        }
        record |= self.model_dump(mode="json", exclude={"prompts", "kl_price", "pairs"})
        record |= {
            "device_seconds": seconds * distributed_state.num_processes,
            "plateau_step": result.plateau_step,
            "update_scale": result.update_scale,
            "history": result.history,
        }
        if distributed_state.is_main_process:
            with create_atomic_directory(
                output_directory, trl_setup.MODEL_FILE_PATTERNS
            ) as model_directory:
                result.save(model_directory)
                (model_directory / RECORD_FILENAME).write_text(to_json(record), encoding="utf-8")
            shutil.rmtree(work_directory / key, ignore_errors=True)
        distributed_state.wait_for_everyone()
        return record

    def launch(
        self, output_directory: Path, work_directory: Path, accelerate_config: str | None
    ) -> dict[str, Any]:
        """Call `run` in a subprocess, whose exit stops its vLLM engine and frees its GPU memory.

        With `accelerate_config`, the job runs under `accelerate launch`.
        """
        if record := read_finished_record(output_directory, self.key):
            return record
        job_path = work_directory / "job.json"
        write_text(job_path, self.model_dump_json())
        command = [sys.executable, "-m", "expost", "rlhf-job", str(job_path), str(output_directory)]
        if accelerate_config:
            launcher = ["-m", "accelerate.commands.launch", "--config_file", accelerate_config]
            command[1:1] = launcher
        exit_code = subprocess.run(command, stdout=2, check=False).returncode
        job_path.unlink()
        record = read_finished_record(output_directory, self.key)
        if not record:
            raise GeneratorError(
                f"training exited with code {exit_code}; see above. Run again to resume."
            )
        return record

    def _read_fine_tuning_rows(self) -> list[Row]:
        return [
            row
            for data in self.config.fine_tune_on
            for row in flatten_groups(read_candidates(data))
        ]

    def _prepare_initial_model(self, work_directory: Path) -> tuple[str, float]:
        """Fine-tune if configured, and return the initial model and the seconds that took."""
        rows = self._read_fine_tuning_rows()
        if not rows:
            return self.generator, 0.0
        from expost.rlhf.fine_tuning import fine_tune

        relevant_fields = {"fine_tune_epochs", "learning_rate", "lora_rank", "seed"}
        key = compute_digest(
            get_model_stamp(self.generator), rows, self.config.model_dump(include=relevant_fields)
        )
        model_directory = work_directory / f"fine-tuned-{key}"
        if not model_directory.exists():
            fine_tune(self.generator, rows, self.config, model_directory)
        return str(model_directory), float((model_directory / "seconds").read_text())


def is_transformers_model(generator: str) -> bool:
    """Return whether `generator` is a model's name or directory, whose weights can be loaded."""
    return not (is_url(generator) or is_function_spec(generator) or generator.startswith("vllm:"))


def read_finished_record(output_directory: Path, key: str) -> dict[str, Any] | None:
    """Return the record in `output_directory` if it is from a finished run with `key`.

    Raises:
        InputError: If the directory holds other files, or a corrupt or newer record.
    """
    check_replaceable(output_directory, RECORD_FILENAME)
    record_path = output_directory / RECORD_FILENAME
    if not record_path.exists():
        return None
    try:
        record = json.loads(record_path.read_bytes())
        if record["format_version"] == FORMAT_VERSION:
            return record if record["key"] == key else None
    except ValueError, LookupError, TypeError:
        raise InputError(
            f"{record_path} is damaged. Delete {output_directory} to train again."
        ) from None
    raise InputError(
        f"{output_directory} is from a later release. Upgrade expost, or choose another directory."
    )
