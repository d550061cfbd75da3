"""Run a causal model on only the tokens that its KV cache does not hold yet."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from expost.scorer.inference.job import Job
from expost.scorer.inference.kv_cache import KVCache, compute_capacity
from expost.scorer.model import attention
from expost.scorer.model.scorer_model import ScorerModel
from expost.scorer.model.token_trie import build_branch_mask
from expost.scorer.tokenization import Window
from expost.stats.arrays import Bools, Ints

# The owner of system messages, which outlive their requests and leave only by eviction.
SYSTEM_MESSAGE_OWNER = "system"
# A segment joins the previous attention group if that adds at most this many masked cells.
MAX_MERGE_CELLS = 4096


class _Segment(NamedTuple):
    """The new tokens of a sequence, with the pages of the whole sequence up to their end."""

    new_ids: list[int]
    pages: Ints


class PackedExecutor:
    """Implements `Executor` with packed attention over a paged KV cache.

    Raises:
        InputError: If the cache's budget is invalid, or too small for `max_length` tokens.
    """

    def __init__(self, network: ScorerModel, max_length: int):
        self._network = network
        # The size of a page depends on the architecture, so it is measured with one token.
        self._cache = KVCache(capacity=1)
        pages, _ = self._cache.page_table.extend(None, [0], 1)
        self._forward([_Segment([0], pages)])
        self._cache = KVCache(compute_capacity(self._cache.byte_count, max_length, network.device))
        self._freed_owners: deque[Hashable] = deque()

    def create_job(self, windows: Sequence[Window], session_ids: Sequence[int] | None) -> Job:
        """Sort `windows`, so that those with a common prefix are adjacent."""
        order = sorted(range(len(windows)), key=lambda index: windows[index].ids)
        return Job(windows, session_ids, order)

    def can_interleave(self, jobs: Sequence[Job]) -> bool:
        """Return whether the cache holds the current windows of all `jobs` at once."""
        token_count = sum(len(job.windows[job.pending[0]].ids) for job in jobs)
        return token_count <= self._cache.page_table.capacity

    def free(self, owner: Hashable) -> None:
        """Free the pages of `owner` before the next allocation."""
        self._freed_owners.append(owner)

    def run_step(self, jobs: Sequence[Job], max_tokens: int) -> None:
        """Run one forward pass over at most `max_tokens` new tokens of `jobs`."""
        table = self._cache.page_table
        while self._freed_owners:
            table.free(self._freed_owners.popleft())
        table.start_step()
        try:
            segments, last_pages = self._allocate_pages(jobs, max_tokens)
            if segments:
                self._forward(segments)
        except BaseException:
            # The page table now lists pages that were never written.
            self._cache = KVCache(table.capacity)
            raise
        outputs = self._cache.read_outputs(list(last_pages.values()))
        for (job, index), output in zip(last_pages, outputs, strict=True):
            job.record_output(index, output)

    def _allocate_pages(
        self, jobs: Sequence[Job], max_tokens: int
    ) -> tuple[list[_Segment], dict[tuple[Job, int], int]]:
        """Return this step's segments, and the last page of each window that they complete."""
        table = self._cache.page_table
        segments: list[_Segment] = []
        last_pages: dict[tuple[Job, int], int] = {}
        for job in jobs:
            job.is_started = True
            step_owner = object()
            for index in job.pending:
                window = job.windows[index]
                owner = job.session_ids[index] if job.session_ids else step_owner
                pages, new_count = table.extend(owner, window.ids, max_tokens)
                table.extend(SYSTEM_MESSAGE_OWNER, window.ids[: window.system_length], 0)
                max_tokens -= new_count
                if new_count:
                    new_ids = window.ids[len(pages) - new_count : len(pages)]
                    segments.append(_Segment(new_ids, pages))
                if len(pages) < len(window.ids):
                    # Without a session, a job keeps only the window that it continues next.
                    if not job.session_ids:
                        table.free(job.key)
                        table.extend(job.key, window.ids, 0)
                        self.free(step_owner)
                    return segments, last_pages
                last_pages[job, index] = int(pages[-1])
            self.free(step_owner)
        return segments, last_pages

    @torch.inference_mode()
    def _forward(self, segments: list[_Segment]) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        for new_ids, pages in segments:
            token_ids += new_ids
            positions += range(len(pages) - len(new_ids), len(pages))
        network, cache = self._network, self._cache
        masks, key_pages = _build_masks(segments, cache.page_table.peak_page_count)
        kernel = attention.create_kernel(masks, key_pages, network.device, network.compute_dtype)
        new_pages = np.concatenate([pages[-len(new_ids) :] for new_ids, pages in segments])
        cache.start_forward(torch.from_numpy(new_pages).to(network.device))
        batch = attention.PackedBatch(token_ids, positions, kernel, cache.append)
        cache.append(network.forward_packed(batch))


def _build_masks(segments: list[_Segment], page_count: int) -> tuple[list[Bools], list[Ints]]:
    """Merge consecutive `segments` into attention groups, and return their masks and key pages.

    Keys are in order of first use, so that rounding does not depend on which pages were free.
    """
    masks, key_pages = [], []
    key_index_by_page = np.full(page_count, -1)
    remaining = deque(segments)
    while remaining:
        branches, page_parts = [], []
        query_count = key_count = 0
        while remaining:
            new_ids, pages = remaining[0]
            added_pages = pages[key_index_by_page[pages] < 0]
            unused_key_count = key_count + len(added_pages) - len(pages)
            if query_count * len(added_pages) + len(new_ids) * unused_key_count > MAX_MERGE_CELLS:
                break
            remaining.popleft()
            key_index_by_page[added_pages] = key_count + np.arange(len(added_pages))
            branches.append((key_index_by_page[pages], len(new_ids)))
            page_parts.append(added_pages)
            query_count += len(new_ids)
            key_count += len(added_pages)
        masks.append(build_branch_mask(branches, key_count))
        key_pages.append(np.concatenate(page_parts))
        key_index_by_page[key_pages[-1]] = -1
    return masks, key_pages
