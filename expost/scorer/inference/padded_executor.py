"""Run a model that can't be packed on padded batches of whole windows, without a KV cache."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from expost.scorer.inference.job import Job
from expost.scorer.model.scorer_model import ScorerModel
from expost.scorer.tokenization import Window

# The most padding in a batch, as a share of the step's tokens.
MAX_PADDING_SHARE = 0.1


@dataclass
class _Row:
    """One sequence of a batch, and the windows of `job` whose outputs it gives."""

    job: Job
    window: Window
    indices: list[int] = field(default_factory=list)


class PaddedExecutor:
    """Implements `Executor`. A window is never split, so a step may exceed `max_tokens` by one."""

    def __init__(self, network: ScorerModel):
        self._network = network

    def create_job(self, windows: Sequence[Window], session_ids: Sequence[int] | None) -> Job:
        """Order `windows` by decreasing length, each followed by its unfinished prefixes."""
        chains: list[list[int]] = []
        for index in sorted(range(len(windows)), key=lambda i: windows[i].ids, reverse=True):
            if chains and self._is_prefix(windows[index], windows[chains[-1][0]]):
                chains[-1].append(index)
            else:
                chains.append([index])
        chains.sort(key=lambda chain: -len(windows[chain[0]].ids))
        return Job(windows, session_ids, [index for chain in chains for index in chain])

    def can_interleave(self, jobs: Sequence[Job]) -> bool:
        """Return true, since there are no partial windows."""
        return True

    def free(self, owner: Hashable) -> None:
        """Do nothing, since nothing is cached."""

    @torch.inference_mode()
    def run_step(self, jobs: Sequence[Job], max_tokens: int) -> None:
        """Run whole windows of `jobs`, until they have `max_tokens` tokens."""
        rows = sorted(self._select_rows(jobs, max_tokens), key=lambda row: -len(row.window.ids))
        for batch in _split_batches(rows, MAX_PADDING_SHARE * max_tokens):
            final, token_logits = self._network.forward_padded([row.window for row in batch])
            final = final.cpu()
            token_logits = None if token_logits is None else token_logits.cpu()
            for row_index, row in enumerate(batch):
                row.job.is_started = True
                for index in row.indices:
                    window, output = row.job.windows[index], final[row_index]
                    if token_logits is not None and not window.is_finished:
                        output = token_logits[row_index, len(window.ids) - 1]
                    row.job.record_output(index, output)

    def _select_rows(self, jobs: Sequence[Job], max_tokens: int) -> list[_Row]:
        rows: list[_Row] = []
        for job in jobs:
            row = None
            for index in job.pending:
                window = job.windows[index]
                if row is None or not self._is_prefix(window, row.window):
                    if max_tokens <= 0:
                        return rows
                    max_tokens -= len(window.ids)
                    row = _Row(job, window)
                    rows.append(row)
                row.indices.append(index)
        return rows

    def _is_prefix(self, window: Window, longer: Window) -> bool:
        """Return whether running `longer` also gives the output of `window`."""
        if window.is_finished or not self._network.is_causal:
            return False
        return longer.ids[: len(window.ids)] == window.ids


def _split_batches(longest_first: list[_Row], max_padding: float) -> Iterator[list[_Row]]:
    batch: list[_Row] = []
    padding = 0
    for row in longest_first:
        if batch:
            padding += len(batch[0].window.ids) - len(row.window.ids)
        if padding > max_padding:
            yield batch
            batch, padding = [], 0
        batch.append(row)
    if batch:
        yield batch
