"""Write a scorer directory: first the model, and after calibration the manifest."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from expost.scorer.held_out import write_held_out_scores
from expost.scorer.loading import open_engine
from expost.scorer.manifest import FILE_NAME, SEEN_FILE_NAME, Manifest
from expost.scorer.probes import PROBE_EXAMPLES
from expost.scorer.scorer import Scorer


def write_model(model: Any, tokenizer: Any, directory: Path) -> None:
    """Save the weights and the tokenizer in Hugging Face's format."""
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def open_model(directory: Path, manifest: Manifest, dtype: str) -> Scorer:
    """Load the model in `directory` under a `manifest` that is not saved yet, to calibrate it."""
    return Scorer(manifest, *open_engine(directory, manifest, dtype))


def write_manifest(scorer: Scorer, directory: Path, seen_prompts: Iterable[str]) -> None:
    """Complete a `directory` that already holds the model, and set the fingerprint of `scorer`."""
    check = scorer.distribution_check
    distribution = check.write(directory) if check else None
    scorer.manifest = scorer.manifest.model_copy(update={"distribution": distribution})
    fingerprinted_fields = scorer.manifest.model_dump_json(
        include={"meaning", "criteria", "template", "max_length", "distribution", "chat_server"},
        exclude={"chat_server": {"url"}},
    )
    digest = hashlib.sha256(fingerprinted_fields.encode())
    for path in sorted(directory.glob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    scorer.manifest = scorer.manifest.model_copy(
        update={
            "fingerprint": digest.hexdigest()[:16],
            "probes": scorer.run_probes(PROBE_EXAMPLES),
            "probe_dtype": "float32" if scorer.engine.is_float32 else "mixed",
        }
    )
    (directory / SEEN_FILE_NAME).write_text("\n".join(sorted(seen_prompts)))
    write_held_out_scores(scorer.held_out_scores, directory)
    # Last, so that an incomplete directory is never a scorer.
    (directory / FILE_NAME).write_text(scorer.manifest.model_dump_json(indent=1), encoding="utf-8")
