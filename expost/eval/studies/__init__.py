"""`expost study`: run a study and write its metrics and report."""

import os
import platform
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from expost.errors import InputError
from expost.eval.studies.stages import Stages
from expost.reporting.page import Report
from expost.reporting.results import to_json
from expost.utils.files import check_replaceable, write_text
from expost.utils.settings import read_yaml, suggest_name

FORMAT_VERSION = 1
MARKER_FILENAME = ".expost-study"
STUDY_KINDS = ("shift", "separation", "distortion", "decoding")
RECORDED_LIBRARIES = ("expost", "numpy", "torch", "transformers", "peft", "trl", "vllm")


def run_study(config: str | Path, out: str | Path) -> Report:
    """Run a study, and write `results.json` and `report.html`.

    Args:
        config: Path of the study's YAML file. Its `kind` key selects the study.
        out: Output directory. Stages that are already cached there are reused.

    Raises:
        InputError: If the config is invalid, `out` cannot be replaced, or `WORLD_SIZE` > 1.
    """
    config, out = Path(config), Path(out)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("run a study as one process. Its `accelerate` key launches the training.")
    raw_config = read_yaml(config)
    kind = raw_config.pop("kind", STUDY_KINDS[0])
    if kind not in STUDY_KINDS:
        suggestion = suggest_name(str(kind), list(STUDY_KINDS))
        raise InputError(f"{config}: unknown kind {kind!r}. {suggestion}")
    study = import_study(kind)
    settings = study.Config.parse(raw_config, str(config), base_directory=config.parent)
    check_replaceable(out, MARKER_FILENAME)
    write_text(out / MARKER_FILENAME, "")
    metrics, report = study.run(settings, Stages(out / "stages"))
    header = {"format_version": FORMAT_VERSION, "kind": kind, "config": settings}
    page = report.html()
    write_text(
        out / "results.json", to_json(header | {"versions": _get_library_versions()} | metrics)
    )
    write_text(out / "report.html", page)
    return report


def import_study(kind: str) -> Any:
    """Import the study `kind`. Its module has `Config` and `run(config, stages)`."""
    return import_module(f"{__name__}.{kind}")


def _get_library_versions() -> dict[str, str]:
    versions = {}
    for name in RECORDED_LIBRARIES:
        distributions = list(metadata.distributions(name=name))
        if distributions:
            versions[name] = distributions[0].version
    return {"python": platform.python_version()} | versions
