"""A calibrated scorer: it renders candidates, runs an engine, and calibrates the outputs."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Self

import numpy as np
import torch

from expost.data.messages import Text
from expost.data.provenance import LabelSource
from expost.data.records import Row
from expost.errors import InputError, ScorerError
from expost.scorer.distribution.check import DistributionCheck
from expost.scorer.held_out import read_held_out_scores
from expost.scorer.inference.engine import ClosedEngine, Engine, PromptCache
from expost.scorer.loading import open_engine, read_manifest
from expost.scorer.manifest import Manifest, Meaning, Probe
from expost.scorer.outputs import calibrate_outputs, reduce_outputs
from expost.scorer.probes import check_probes
from expost.scorer.result import ScoreResult, concatenate_results
from expost.scorer.tokenization import RenderedCandidate, Renderer, TruncationStats, Window
from expost.stats.arrays import Bools, Floats
from expost.utils.concurrency import release_openmp_threads, run_in_daemon_thread
from expost.utils.progress import open_progress_bar, track_progress

# The candidates that are rendered at once. These bound the memory of a call of any size.
CHUNK_CANDIDATES = 1024
PREFIX_CHUNK_CANDIDATES = 128

# (prompt, completion) pairs.
Candidates = Sequence[tuple[Text, Text]]


class Scorer:
    """Gives each candidate one probability per criterion.

    Attributes:
        held_out_scores: Per calibration prompt, its scores, with shape [candidate, criterion].
        distribution_check: Flags unfamiliar input. None if the scorer was saved without one.
        truncation_stats: How many of the candidates scored so far exceeded `max_length`.
    """

    def __init__(self, manifest: Manifest, renderer: Renderer, engine: Engine):
        self.manifest = manifest
        self.renderer = renderer
        self.engine = engine
        self.truncation_stats = TruncationStats()
        self.held_out_scores: list[Floats] = []
        self.distribution_check: DistributionCheck | None = None

    @classmethod
    def load(cls, folder: str | Path, dtype: str = "auto", server: str | None = None) -> Scorer:
        """Load a saved scorer, and check that it reproduces its probe examples.

        Args:
            folder: The scorer's directory.
            dtype: `auto`, `float32` or `bfloat16`.
            server: The address of a vLLM pooling runner that serves this directory. By default
                the model runs in this process. For a scorer that was calibrated on a chat server,
                it replaces the saved address.

        Raises:
            InputError: If the directory is damaged, or the model is not the one that was saved.
            ScorerError: If `server` fails.
        """
        directory = Path(folder)
        manifest = read_manifest(directory)
        scorer = cls(manifest, *open_engine(directory, manifest, dtype, server))
        probes = scorer.run_probes([(probe.prompt, probe.completion) for probe in manifest.probes])
        check_probes(manifest, probes, scorer.engine.is_float32, server or str(directory))
        scorer.held_out_scores = read_held_out_scores(directory, len(manifest.criteria))
        if manifest.distribution:
            scorer.distribution_check = DistributionCheck.read(directory, manifest.distribution)
        if read_manifest(directory) != manifest:
            raise InputError(f"{directory} was replaced while it was loading. Load it again.")
        release_openmp_threads()
        return scorer

    @property
    def criteria(self) -> list[str]:
        """The names of the criteria, in the order of the score columns."""
        return list(self.manifest.criteria)

    @property
    def meaning(self) -> Meaning:
        """What a score is the probability of."""
        return self.manifest.meaning

    @property
    def fingerprint(self) -> str:
        """A digest of the weights and of the settings that affect a score."""
        return self.manifest.fingerprint

    @property
    def scores_prefixes(self) -> bool:
        """Whether this scorer can score unfinished candidates."""
        return self.manifest.has_prefix_calibrators

    @property
    def has_distribution_check(self) -> bool:
        """Whether this scorer can flag a candidate as `out_of_distribution`."""
        return self.distribution_check is not None

    @property
    def label_source(self) -> LabelSource | None:
        """The source of the calibration labels, or None if they don't record it."""
        return self.manifest.label_source

    def close(self) -> None:
        """Release the model, its cache and its thread, once the running calls have ended.

        This does not block. Later calls raise `ScorerError`.
        """
        self.engine = ClosedEngine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def create_cache(self) -> PromptCache:
        """Return a handle under which one request's tokens stay cached until it is dropped."""
        return PromptCache(self.engine)

    async def is_up(self) -> bool:
        """Return whether the engine is reachable and not stalled."""
        return await self.engine.is_up()

    def score(self, prompt: Text, completions: Sequence[Text]) -> list[dict[str, float]]:
        """Return the scores of each completion of `prompt`, by criterion.

        Raises:
            InputError: If `completions` is one string.
        """
        if isinstance(completions, str):
            raise InputError("completions must be a list. For one, pass [completion].")
        scores = self.score_many([(prompt, completion) for completion in completions])
        return [dict(zip(self.criteria, row, strict=True)) for row in scores.tolist()]

    def score_many(
        self,
        candidates: Candidates,
        caches: Sequence[PromptCache] | None = None,
        finished: Sequence[bool] | None = None,
    ) -> Floats:
        """Like `score_candidates`, but return only scores, with shape [candidate, criterion]."""
        return self.score_candidates(candidates, caches, finished).scores

    def score_candidates(
        self,
        candidates: Candidates,
        caches: Sequence[PromptCache] | None = None,
        finished: Sequence[bool] | None = None,
        show_progress: bool = False,
    ) -> ScoreResult:
        """Score (prompt, completion) pairs, and report which were truncated or unfamiliar.

        Where the prompt was shortened or the input is out of distribution, a score is multiplied
        by its criterion's base rate.

        Args:
            candidates: (prompt, completion) pairs.
            caches: Per candidate, its request's handle from `create_cache`.
            finished: Per candidate, false if the completion is a prefix. Its score is then the
                probability that the finished candidate passes. By default all are true.
            show_progress: Whether to report progress on stderr.

        Raises:
            InputError: If a candidate is unfinished and this scorer has no prefix calibrator.
            ScorerError: If the model fails or gives a value that is not finite.
        """
        results = []
        for chunk in _iterate_chunks(len(candidates), show_progress):
            rendered, is_flagged = self._prepare_candidates(
                candidates[chunk], finished and finished[chunk]
            )
            outputs = self.compute_outputs(rendered, caches and caches[chunk])
            results.append(calibrate_outputs(self.manifest, outputs, rendered, is_flagged))
        return concatenate_results(results, len(self.criteria))

    async def score_async(
        self,
        candidates: Candidates,
        caches: Sequence[PromptCache] | None = None,
        finished: Sequence[bool] | None = None,
    ) -> ScoreResult:
        """Like `score_candidates`, but scheduled fairly among concurrent calls, and cancellable."""
        results = []
        for chunk in _iterate_chunks(len(candidates)):
            # On a thread of its own, tokenizing a long text delays no other call.
            rendered, is_flagged = await run_in_daemon_thread(
                self._prepare_candidates, candidates[chunk], finished and finished[chunk]
            )
            self.truncation_stats.count(rendered)
            inputs = _get_engine_inputs(rendered, caches and caches[chunk])
            outputs = _check_finite(await self.engine.infer_async(*inputs))
            results.append(calibrate_outputs(self.manifest, outputs, rendered, is_flagged))
        return concatenate_results(results, len(self.criteria))

    def score_rows(self, rows: Sequence[Row], raw: bool = False) -> Floats:
        """Return scores with shape [row, criterion], or with `raw` the logits. Shows progress."""
        candidates = [(row.prompt, row.completion) for row in rows]
        if raw:
            return self.compute_logits(candidates, show_progress=True)
        return self.score_candidates(candidates, show_progress=True).scores

    def score_prefixes(self, rows: Sequence[Row], every: int) -> tuple[ScoreResult, list[Floats]]:
        """Score `rows` and their prefixes. In this process, the model reads each row once.

        Args:
            rows: Finished candidates.
            every: The number of the scorer's tokens from one prefix to the next.

        Returns:
            The result for the finished rows, and per row the scores of its prefixes, with shape
            [prefix, criterion].
        """
        results, prefix_scores = [], []
        for start in track_progress(range(0, len(rows), PREFIX_CHUNK_CANDIDATES), "Scoring chunks"):
            chunk = rows[start : start + PREFIX_CHUNK_CANDIDATES]
            candidates = [(row.prompt, row.completion) for row in chunk]
            rendered = self.renderer.render(candidates)
            self.truncation_stats.count(rendered)
            prefixes = [self._list_prefixes(candidate, every) for candidate in rendered]
            combined = rendered + [prefix for row_prefixes in prefixes for prefix in row_prefixes]
            for row, row_prefixes in zip(chunk, prefixes, strict=True):
                candidates += [(row.prompt, self.renderer.decode(item)) for item in row_prefixes]
            finished = [item.windows[0].is_finished for item in combined]
            is_flagged = self._flag_candidates(candidates, finished)
            outputs = self._run_engine(combined)
            result = calibrate_outputs(self.manifest, outputs, combined, is_flagged)
            results.append(result[: len(chunk)])
            boundaries = np.cumsum([len(row_prefixes) for row_prefixes in prefixes])
            prefix_scores += np.split(result.scores[len(chunk) :], boundaries[:-1])
        return concatenate_results(results, len(self.criteria)), prefix_scores

    def compute_logits(
        self,
        candidates: Candidates,
        caches: Sequence[PromptCache] | None = None,
        finished: Sequence[bool] | None = None,
        show_progress: bool = False,
    ) -> Floats:
        """Like `score_many`, but return the logits before calibration."""
        logits = [np.empty((0, len(self.criteria)))]
        for chunk in _iterate_chunks(len(candidates), show_progress):
            rendered = self.renderer.render(candidates[chunk], finished and finished[chunk])
            outputs = self.compute_outputs(rendered, caches and caches[chunk])
            logits.append(reduce_outputs(self.manifest, outputs, rendered))
        return np.concatenate(logits)

    def compute_outputs(
        self, rendered: list[RenderedCandidate], caches: Sequence[PromptCache] | None = None
    ) -> Floats:
        """Return the model's own outputs for `rendered`, with shape [window, output].

        Raises:
            ScorerError: If the model fails or gives a value that is not finite.
        """
        self.truncation_stats.count(rendered)
        return self._run_engine(rendered, caches)

    def run_probes(self, examples: Sequence[tuple[str, str]]) -> list[Probe]:
        """Return the tokens and scores of `examples`, which identify the model and calibrators."""
        # A base rate of 1 leaves the scores unscaled where `max_length` is too short for an
        # example. A separate scorer also keeps the examples out of `truncation_stats`.
        manifest = self.manifest.update_heads("base_rate", dict.fromkeys(self.criteria, 1.0))
        scores = Scorer(manifest, self.renderer, self.engine).score_many(examples).tolist()
        rendered = self.renderer.render(examples)
        return [
            Probe(prompt=prompt, completion=completion, ids=candidate.windows[0].ids, scores=row)
            for (prompt, completion), candidate, row in zip(examples, rendered, scores, strict=True)
        ]

    def _flag_candidates(self, candidates: Candidates, finished: Sequence[bool] | None) -> Bools:
        if self.distribution_check is None:
            return np.zeros(len(candidates), dtype=bool)
        return self.distribution_check.flag_candidates(candidates, finished)

    def _prepare_candidates(
        self, candidates: Candidates, finished: Sequence[bool] | None
    ) -> tuple[list[RenderedCandidate], Bools]:
        """Return the rendered candidates, and whether each is out of distribution."""
        rendered = self.renderer.render(candidates, finished)
        return rendered, self._flag_candidates(candidates, finished)

    def _run_engine(
        self, rendered: list[RenderedCandidate], caches: Sequence[PromptCache] | None = None
    ) -> Floats:
        return _check_finite(self.engine.infer(*_get_engine_inputs(rendered, caches)))

    def _list_prefixes(self, candidate: RenderedCandidate, every: int) -> list[RenderedCandidate]:
        window = candidate.windows[0]
        text_end = len(window.ids) - len(self.manifest.template.end)
        return [
            RenderedCandidate([window.get_prefix(length)], candidate.prompt_cut)
            for length in range(window.start + every, text_end + 1, every)
        ]


def _iterate_chunks(count: int, show_progress: bool = False) -> Iterator[slice]:
    with open_progress_bar("Scoring", count) if show_progress else nullcontext() as advance:
        for start in range(0, count, CHUNK_CANDIDATES):
            yield slice(start, start + CHUNK_CANDIDATES)
            if advance:
                advance(min(CHUNK_CANDIDATES, count - start))


def _get_engine_inputs(
    rendered: list[RenderedCandidate], caches: Sequence[PromptCache] | None
) -> tuple[list[Window], list[int] | None]:
    """Return the windows of `rendered`, and the session id of each if there are `caches`."""
    windows = [window for candidate in rendered for window in candidate.windows]
    if not caches:
        return windows, None
    session_ids = []
    for cache, candidate in zip(caches, rendered, strict=True):
        session_ids += [cache.session_id] * len(candidate.windows)
    return windows, session_ids


def _check_finite(outputs: torch.Tensor) -> Floats:
    values = outputs.double().numpy()
    if not np.isfinite(values).all():
        raise ScorerError("the scorer gave a value that is not a number.")
    return values
