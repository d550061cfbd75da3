"""Stand-ins for faults and speed. The real scorer and back ends have tests of their own."""

import asyncio
import itertools
import re

import numpy as np

from expost.data.messages import get_completion_text
from expost.generator import Candidate, Generator
from expost.scorer.result import ScoreResult
from expost.scorer.tokenization import TruncationStats
from expost.utils.concurrency import DaemonWorker


class NumberScorer:
    """A candidate's scores are the decimals in its text: the first, or a prefix's last."""

    meaning = "acceptability"
    fingerprint = "numbers"
    scores_prefixes = True
    held_out_scores = ()
    has_distribution_check = True
    label_source = None

    def __init__(self, criteria=("label",)):
        self.criteria = list(criteria)
        self.truncation_stats = TruncationStats()
        self._worker = DaemonWorker("number-scorer")
        self.candidate_count = 0
        self.is_closed = False

    def close(self):
        self.is_closed = True

    def create_cache(self):
        return None

    async def is_up(self):
        return True

    async def score_async(self, *arguments):
        return await asyncio.wrap_future(self._worker.submit(self.score_candidates, *arguments))

    def score_many(self, candidates, caches=None, finished=None):
        self.candidate_count += len(candidates)
        count, rows = len(self.criteria), []
        for index, (_, completion) in enumerate(candidates):
            decimals = re.findall(r"\d\.\d+|nan", get_completion_text(completion) or "0.5")
            rows.append(decimals[:count] if not finished or finished[index] else decimals[-count:])
        return np.array(rows, dtype=float)

    def score_candidates(self, candidates, caches=None, finished=None, show_progress=False):
        """Flag a candidate if it or its prompt contains `overlong` or `unfamiliar`.

        Unlike a real scorer, this one leaves the scores of a flagged candidate as they are.
        """
        truncated = np.array(["overlong" in str(candidate) for candidate in candidates])
        is_flagged = np.array(["unfamiliar" in str(candidate) for candidate in candidates])
        scores = self.score_many(candidates, caches, finished)
        return ScoreResult(scores, truncated, is_flagged & self.has_distribution_check)

    def score_rows(self, rows):
        return self.score_many([(row.prompt, row.completion) for row in rows])


class ScriptedGenerator(Generator):
    """Yields the script in turn: text a word per token, a Candidate whole. Errors are raised."""

    model = "scripted"

    def __init__(self, *script, wave=1, seconds_per_token=0.0):
        self.script = itertools.cycle(script)
        self.wave, self.seconds_per_token = wave, seconds_per_token
        self.samplings, self.tokens = [], 0

    async def stream(self, prompt, sampling):
        self.samplings.append(sampling)
        if isinstance(text := next(self.script), Exception):
            raise text
        if isinstance(text, Candidate):
            yield text
            return
        words = text.split()
        kept = words[: sampling.max_tokens]
        for count in range(1, len(kept) + 1):
            await asyncio.sleep(60 if kept[count - 1] == "hang" else self.seconds_per_token)
            self.tokens += 1
            reason = "stop" if count == len(words) else "length" if count == len(kept) else None
            yield Candidate(" ".join(kept[:count]), count, reason)
