"""The calibrated scores of a scorer's calibration prompts, stored without their text."""

import json
from pathlib import Path

import numpy as np

from expost.errors import InputError, get_first_line
from expost.stats.arrays import Floats, Ints

FILE_NAME = "held_out_scores.json"
MAX_PROMPTS = 500
MAX_CANDIDATES = 32
DECIMALS = 4


def group_scores(scores: Floats, prompt_indices: Ints) -> list[Floats]:
    """Group `scores` ([row, criterion]) into one rounded [candidate, criterion] array per prompt.

    At most `MAX_PROMPTS` random prompts are kept, each with its first `MAX_CANDIDATES` rows in
    their original order.
    """
    selected = np.random.default_rng(0).permutation(np.unique(prompt_indices))[:MAX_PROMPTS]
    rounded = scores.round(DECIMALS)
    return [rounded[prompt_indices == index][:MAX_CANDIDATES] for index in np.sort(selected)]


def write_held_out_scores(groups: list[Floats], directory: Path) -> None:
    """Write the result of `group_scores` into a scorer directory."""
    content = {"format_version": 1, "prompts": [group.tolist() for group in groups]}
    (directory / FILE_NAME).write_text(json.dumps(content, separators=(",", ":")))


def read_held_out_scores(directory: Path, criterion_count: int) -> list[Floats]:
    """Return a scorer directory's held-out scores, or an empty list if it stores none.

    Raises:
        InputError: If the file is damaged.
    """
    path = directory / FILE_NAME
    if not path.exists():
        return []
    try:
        prompts = json.loads(path.read_bytes())["prompts"]
        groups = [np.array(group, dtype=float) for group in prompts]
        for group in groups:
            if group.shape[1:] != (criterion_count,) or not ((group >= 0) & (group <= 1)).all():
                raise ValueError(f"expected {criterion_count} probabilities per candidate")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged ({get_first_line(error)}). Copy it again.") from None
    return groups
