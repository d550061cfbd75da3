"""Preferences as a graph, with an edge from each winner to its loser."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from expost.stats.arrays import Bools


def find_cycle_edges(edges: Sequence[tuple[Hashable, Hashable]]) -> list[int]:
    """Return the indices of the edges on a cycle, grouped by strongly connected component."""
    from scipy.sparse.csgraph import connected_components

    if not edges:
        return []
    node_indices: dict[Hashable, int] = {}
    indexed_edges = []
    for edge in edges:
        indexed_edges.append([node_indices.setdefault(node, len(node_indices)) for node in edge])
    endpoints_2e = np.array(indexed_edges).T
    _, components = connected_components(
        _build_adjacency_matrix(endpoints_2e, len(node_indices)), connection="strong"
    )
    source_components, target_components = components[endpoints_2e]
    return sorted(
        np.flatnonzero(source_components == target_components).tolist(),
        key=source_components.__getitem__,
    )


def compute_comparability(edges: Sequence[tuple[int, int]], node_count: int) -> Bools:
    """Return a [node, node] mask of the pairs connected by a path in either direction."""
    from scipy.sparse.csgraph import shortest_path

    endpoints_2e = np.array(edges, dtype=int).reshape(-1, 2).T
    is_reachable = np.isfinite(
        shortest_path(_build_adjacency_matrix(endpoints_2e, node_count), unweighted=True)
    )
    return np.asarray(is_reachable | is_reachable.T)


def _build_adjacency_matrix(endpoints_2e: Any, node_count: int) -> Any:
    from scipy.sparse import csr_array

    return csr_array(
        (np.ones(endpoints_2e.shape[1]), tuple(endpoints_2e.astype(np.int32))),
        (node_count, node_count),
    )
