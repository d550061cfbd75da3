"""A fitted distribution check, and its file."""

import hashlib
import io
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Literal, Self

import numpy as np

from expost.data.messages import Text, get_completion_text, get_turns
from expost.errors import InputError, get_first_line
from expost.scorer.distribution.ngrams import NgramCounts, extract_ngrams, hash_texts
from expost.scorer.distribution.statistics import Detector, measure_texts
from expost.stats.arrays import Bools
from expost.utils.settings import StrictModel

FILE_NAME = "distribution.npz"

# `prompt` is the last user message, and `last_line` is the last line of that. In a message that
# has a long context, the context would hide an unusual question.
Part = Literal["prompt", "last_line", "candidate"]


class DistributionRecord(StrictModel):
    """The manifest's entry for the check: its cut-offs, and the SHA-256 digest of its file."""

    detectors: dict[Part, Detector]
    digest: str


def get_user_lines(prompt: Text) -> list[str]:
    """Return the non-blank lines of the last user message, or else of the last message."""
    turns = get_turns(prompt)
    texts = [text for role, text in turns if role == "user"] or [text for _, text in turns]
    return [line for text in texts[-1:] for line in text.splitlines() if line.strip()]


def get_prompt_parts(lines: list[str], template_lines: Set[int]) -> dict[Part, str]:
    """Return the examined parts of a prompt, without the lines hashed in `template_lines`."""
    if template_lines:
        hashes = hash_texts(lines).tolist()
        lines = [line for line, key in zip(lines, hashes, strict=True) if key not in template_lines]
    return {"prompt": "\n".join(lines), "last_line": "".join(lines[-1:])}


class DistributionCheck:
    """Flags a candidate if it or its prompt is unlike the data that the check was fitted on.

    Args:
        detectors: The cut-offs of each examined part.
        counts: The n-gram counts of each examined part.
        template_lines: Hashes of the lines that many prompts share, which are not examined.
    """

    def __init__(
        self,
        detectors: dict[Part, Detector],
        counts: dict[Part, NgramCounts],
        template_lines: Set[int],
    ):
        self.detectors, self.counts, self.template_lines = detectors, counts, template_lines

    def flag_candidates(
        self, candidates: Sequence[tuple[Text, Text]], finished: Sequence[bool] | None = None
    ) -> Bools:
        """Return a flag for each of one or more (prompt, completion) pairs.

        Args:
            candidates: (prompt, completion) pairs.
            finished: Per candidate, false if the completion is a prefix. By default all are true.
        """
        is_finished = np.array(finished or [True] * len(candidates), dtype=bool)
        completions = [get_completion_text(completion) for _, completion in candidates]
        flags = self._flag_part("candidate", completions, is_finished)

        indices_by_lines: dict[tuple[str, ...], int] = {}
        prompt_indices = [
            indices_by_lines.setdefault(tuple(get_user_lines(prompt)), len(indices_by_lines))
            for prompt, _ in candidates
        ]
        prompts = [get_prompt_parts(list(lines), self.template_lines) for lines in indices_by_lines]
        for part in self.detectors.keys() - {"candidate"}:
            texts = [prompt[part] for prompt in prompts]
            flags |= self._flag_part(part, texts, np.ones(len(texts), dtype=bool))[prompt_indices]
        return flags

    def _flag_part(self, part: Part, texts: list[str], is_finished: Bools) -> Bools:
        detector, ngrams = self.detectors[part], extract_ngrams(texts)
        counts = self.counts[part].get_counts(ngrams.hashes)
        measures = measure_texts(ngrams, counts, detector.reference.group_count)
        return detector.flag_texts(measures, is_finished)

    def write(self, directory: Path) -> DistributionRecord:
        """Write the counts into a scorer directory, and return the entry for its manifest."""
        arrays = {"template_lines": np.array(sorted(self.template_lines), dtype=np.uint32)}
        for part, counts in self.counts.items():
            arrays[part] = np.stack([counts.hashes, counts.counts])
        path = directory / FILE_NAME
        np.savez(path, allow_pickle=False, **arrays)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        return DistributionRecord(detectors=self.detectors, digest=digest)

    @classmethod
    def read(cls, directory: Path, record: DistributionRecord) -> Self:
        """Read the check that `record` describes from a scorer directory.

        Raises:
            InputError: If the file is missing, or is not the one that was saved.
        """
        path = directory / FILE_NAME
        try:
            content = path.read_bytes()
            if hashlib.sha256(content).hexdigest() != record.digest:
                raise ValueError("its digest differs from the manifest's")
            arrays = np.load(io.BytesIO(content), allow_pickle=False)
            counts = {part: NgramCounts(*arrays[part]) for part in record.detectors}
            return cls(record.detectors, counts, set(arrays["template_lines"].tolist()))
        except (OSError, ValueError, LookupError) as error:
            raise InputError(
                f"{path} is damaged ({get_first_line(error)}). Copy it again."
            ) from None
