"""Track which page of the KV cache holds which token, for all requests together.

A page holds one token, so a sequence reuses exactly the prefix that is already cached. The table
is a radix tree: sequences with a common prefix share its pages, whichever request they are from.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from expost.stats.arrays import Ints
from expost.utils.sequences import count_common_prefix


@dataclass(eq=False, slots=True)
class _Node:
    token_ids: list[int]
    pages: Ints
    parent: _Node | None
    # Always a subset of the parent's owners.
    owners: set[Hashable] = field(default_factory=set)
    # Keyed by each child's first token id.
    children: dict[int, _Node] = field(default_factory=dict)
    last_step: int = -1


class PageTable:
    """Allocates at most `capacity` pages, and evicts the least recently used ones for more.

    Attributes:
        peak_page_count: The most pages that were ever in use. Every page index is below it.
    """

    def __init__(self, capacity: int):
        self.capacity = capacity
        self.peak_page_count = 0
        self._root = _Node([], np.empty(0, dtype=np.int64), None)
        self._free_pages: list[int] = []
        # Least recently used first. A node precedes its parent, so the first is always a leaf.
        self._nodes: OrderedDict[_Node, None] = OrderedDict()
        self._step = 0

    @property
    def used_page_count(self) -> int:
        """The number of pages that hold a token."""
        return self.peak_page_count - len(self._free_pages)

    def start_step(self) -> None:
        """Start a forward pass. The pages that `extend` returns are pinned until the next one."""
        self._step += 1

    def extend(self, owner: Hashable, token_ids: list[int], max_new: int) -> tuple[Ints, int]:
        """Find the cached prefix of `token_ids`, and allocate pages for the tokens after it.

        Args:
            owner: The key under which the pages stay allocated, until `free` or eviction.
            token_ids: The sequence.
            max_new: The most pages to allocate. Fewer are allocated if all others are pinned.

        Returns:
            The pages of a prefix of `token_ids`, and how many at its end are new. The caller must
            write the new pages in this step.
        """
        path = self._match_prefix(token_ids)
        self._touch(path, owner)
        cached_count = sum(len(node.token_ids) for node in path)
        new_pages = self._allocate(min(max_new, len(token_ids) - cached_count))
        if new_pages:
            parent = path[-1] if path else self._root
            new_ids = token_ids[cached_count : cached_count + len(new_pages)]
            if parent.owners == {owner} and not parent.children:
                # A streamed candidate stays one node, instead of gaining one per check.
                parent.token_ids += new_ids
                parent.pages = np.append(parent.pages, new_pages)
            else:
                leaf = parent.children[new_ids[0]] = _Node(new_ids, np.array(new_pages), parent)
                path.append(leaf)
                self._touch(path, owner)
        return np.concatenate([node.pages for node in [self._root, *path]]), len(new_pages)

    def free(self, owner: Hashable) -> None:
        """Remove `owner` from its pages, and free those that have no other owner."""
        pending = list(self._root.children.values())
        while pending:
            node = pending.pop()
            if owner in node.owners:
                pending += node.children.values()
                node.owners.remove(owner)
                if not node.owners:
                    self._remove(node)

    def _match_prefix(self, token_ids: list[int]) -> list[_Node]:
        path, node, position = [], self._root, 0
        while position < len(token_ids) and (child := node.children.get(token_ids[position])):
            segment = token_ids[position : position + len(child.token_ids)]
            if segment != child.token_ids:
                child = self._split(node, child, count_common_prefix(segment, child.token_ids))
            path.append(child)
            node, position = child, position + len(child.token_ids)
        return path

    def _split(self, parent: _Node, node: _Node, length: int) -> _Node:
        """Move the first `length` tokens of `node` to a new node above it, and return that."""
        head = _Node(node.token_ids[:length], node.pages[:length], parent, set(node.owners))
        node.token_ids, node.pages, node.parent = node.token_ids[length:], node.pages[length:], head
        parent.children[head.token_ids[0]] = head
        head.children[node.token_ids[0]] = node
        return head

    def _touch(self, path: list[_Node], owner: Hashable) -> None:
        for node in reversed(path):
            node.owners.add(owner)
            node.last_step = self._step
            self._nodes[node] = None
            self._nodes.move_to_end(node)

    def _allocate(self, page_count: int) -> list[int]:
        while self.used_page_count + page_count > self.capacity:
            oldest = next(iter(self._nodes), None)
            if oldest is None or oldest.last_step == self._step:
                page_count = self.capacity - self.used_page_count
                break
            self._remove(oldest)
        reused_start = max(0, len(self._free_pages) - page_count)
        pages = self._free_pages[reused_start:]
        del self._free_pages[reused_start:]
        first_unused = self.peak_page_count
        self.peak_page_count += page_count - len(pages)
        return [*pages, *range(first_unused, self.peak_page_count)]

    def _remove(self, node: _Node) -> None:
        assert node.parent is not None
        del node.parent.children[node.token_ids[0]]
        del self._nodes[node]
        self._free_pages += node.pages.tolist()
