"""The real service around `NumberScorer`.

Arguments: the generator's URL (empty for none), and the settings as JSON. With the further
setting `constant_score`, every text gets that score, so that no text fails the scorer. A scorer
directory's `expost.json`, if there is one, holds `ConstantScorer`'s score and attributes to set.
The setting `fallback` holds the arguments of a `FallbackGenerator`.
"""

import json
import logging
import sys

import numpy as np

from expost.generator import Sampling, open_generator
from expost.router.search.fallback import FallbackGenerator
from expost.serving.server import run_service
from expost.serving.service import Service
from expost.serving.settings import ServiceSettings
from support.fakes import NumberScorer


class ConstantScorer(NumberScorer):
    """Gives every text `score`."""

    def __init__(self, score):
        super().__init__()
        self.score = score

    def score_many(self, candidates, caches=None, finished=None):
        assert not self.is_closed
        return np.full((len(candidates), len(self.criteria)), self.score)


def load_scorer(directory):
    path = directory / "expost.json"
    attributes = json.loads(path.read_text()) if path.exists() else {}
    score = attributes.pop("score", constant_score)
    scorer = NumberScorer() if score is None else ConstantScorer(score)
    vars(scorer).update(attributes)
    return scorer


logging.basicConfig(level=logging.INFO)
options = json.loads(sys.argv[2])
constant_score = options.pop("constant_score", None)
fallback = FallbackGenerator(**options.pop("fallback")) if "fallback" in options else None
generator = open_generator(sys.argv[1]) if sys.argv[1] else None
settings = ServiceSettings(**options)
run_service(Service(settings, load_scorer, generator, Sampling(max_tokens=None), fallback))
