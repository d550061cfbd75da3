"""Pack training sequences into tries, so that a causal model reads a shared prefix once.

A token attends only to its ancestors and has its depth as its position, which is equivalent to
running each sequence alone.
"""

from collections.abc import Sequence

import numpy as np

from expost.scorer.tokenization import Window
from expost.stats.arrays import Bools

# A trie's attention mask is quadratic in its size, so a larger trie costs more than it saves.
MAX_TRIE_TOKENS = 2048
# Below this size, unrelated prompts share a trie, which reduces the number of attention calls.
MIN_TRIE_TOKENS = 96


class TokenTrie:
    """Token sequences with their common prefixes merged.

    Attributes:
        tokens: The token id of each node, in insertion order.
        depths: The depth of each node, which is its position id.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        # Per inserted sequence: its path, and how many nodes at the end of the path it created.
        self._branches: list[tuple[list[int], int]] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def insert(self, ids: list[int]) -> list[int]:
        """Insert a sequence, and return its path: the node index of each token."""
        path, node, initial_size = [], -1, len(self)
        for depth, token in enumerate(ids):
            node = self._children.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.depths.append(depth)
            path.append(node)
        if new_count := len(self) - initial_size:
            self._branches.append((path, new_count))
        return path

    def build_attention_mask(self) -> Bools:
        """Return whether each node attends to each other node, with shape [query, key]."""
        return build_branch_mask(self._branches, len(self))


def build_branch_mask(
    branches: Sequence[tuple[Sequence[int] | np.ndarray, int]], key_count: int
) -> Bools:
    """Return the causal attention mask of the new tokens of `branches`, with shape [query, key].

    Args:
        branches: Per sequence, the key index of each token, and how many tokens at its end are
            new. The new tokens of one sequence must have consecutive key indices.
        key_count: The number of distinct keys.
    """
    mask = np.zeros((sum(new_count for _, new_count in branches), key_count), dtype=bool)
    first_row = 0
    for path, new_count in branches:
        rows = mask[first_row : first_row + new_count]
        rows[0, path[:-new_count]] = True
        rows[1:] = rows[0]
        first_key = path[-new_count]
        rows[:, first_key : first_key + new_count] = np.tri(new_count, dtype=bool)
        first_row += new_count
    return mask


def pack_windows(windows: Sequence[Window]) -> list[tuple[TokenTrie, list[int]]]:
    """Insert `windows` into tries of bounded size, and return each window's trie and path."""
    placements = {}
    trie = TokenTrie()
    prompt: list[int] | None = None
    # Sorting makes windows with a common prefix adjacent.
    for index in sorted(range(len(windows)), key=lambda index: windows[index].ids):
        window = windows[index]
        previous_prompt, prompt = prompt, window.ids[: window.start]
        # A long prompt is worth sharing even in a trie above the usual limit.
        limit = MAX_TRIE_TOKENS + window.start if prompt == previous_prompt else MIN_TRIE_TOKENS
        if len(trie) >= limit and not _shares_long_prefix(prompt, previous_prompt, len(trie)):
            trie = TokenTrie()
        placements[index] = trie, trie.insert(window.ids)
    return [placements[index] for index in range(len(windows))]


def _shares_long_prefix(prompt: list[int], other: list[int] | None, trie_size: int) -> bool:
    """Return whether the common prefix, such as a system message, justifies one trie."""
    if other is None or trie_size >= MAX_TRIE_TOKENS:
        return False
    min_length = max(trie_size // 4, 16)
    return prompt[:min_length] == other[:min_length]
