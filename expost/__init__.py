"""Calibrated scoring and cost-based routing for LLM answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from expost.errors import ExpostError as ExpostError
    from expost.eval.audit import audit as audit
    from expost.eval.comparison import evaluate as evaluate
    from expost.eval.studies import run_study as run_study
    from expost.generator import Sampling as Sampling
    from expost.generator import open_generator as open_generator
    from expost.labeling.pool import label as label
    from expost.rlhf.rewards import make_reward_function as make_reward_function
    from expost.router.decision import Decision as Decision
    from expost.router.policy.config import Policy as Policy
    from expost.router.router import Router as Router
    from expost.router.search.fallback import FallbackGenerator as FallbackGenerator
    from expost.scorer.calibration.calibrate import calibrate as calibrate
    from expost.scorer.scorer import Scorer as Scorer
    from expost.scorer.training.config import TrainConfig as TrainConfig
    from expost.scorer.training.train import train as train

# Imported on first use, so that `import expost` loads no torch.
_MODULES = {
    "Decision": "router.decision",
    "ExpostError": "errors",
    "FallbackGenerator": "router.search.fallback",
    "Policy": "router.policy.config",
    "Router": "router.router",
    "Sampling": "generator",
    "Scorer": "scorer.scorer",
    "TrainConfig": "scorer.training.config",
    "audit": "eval.audit",
    "calibrate": "scorer.calibration.calibrate",
    "evaluate": "eval.comparison",
    "label": "labeling.pool",
    "make_reward_function": "rlhf.rewards",
    "open_generator": "generator",
    "run_study": "eval.studies",
    "train": "scorer.training.train",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'expost' has no attribute {name!r}")
    return getattr(import_module(f"expost.{_MODULES[name]}"), name)
