"""Splits by prompt, which depend on the seed and not on the order of the rows."""

import hashlib
from collections.abc import Sequence

from expost.data.messages import Text, get_turns


def get_prompt_key(prompt: Text) -> str:
    """Return the text of `prompt` with case and whitespace normalized, to prevent split leakage."""
    return " ".join(word for _, text in get_turns(prompt) for word in text.casefold().split())


def compute_prompt_digest(prompt: Text) -> str:
    """Return a 12-character hash of `get_prompt_key(prompt)`."""
    return hashlib.sha256(get_prompt_key(prompt).encode()).hexdigest()[:12]


def assign_splits(keys: Sequence[str], shares: Sequence[float], seed: int) -> dict[str, int]:
    """Map each distinct key to a split index.

    Split `i + 1` gets the fraction `shares[i]` of the keys, and at least one key if that fraction
    is positive. Split 0 gets the remaining keys.
    """
    shuffled = sorted(set(keys), key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest())
    split_indices = []
    for split_index, share in enumerate(shares, 1):
        split_indices += [split_index] * max(share > 0, round(share * len(shuffled)))
    return dict(zip(shuffled, split_indices + [0] * len(shuffled), strict=False))
