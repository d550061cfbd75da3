"""Checks whether the prompts in the data cover the prompts in production traffic."""

import random

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from expost.data.messages import Text
from expost.data.splits import get_prompt_key
from expost.errors import InputError
from expost.eval.audit.checks import MAX_EXAMPLES, MIN_PROMPTS, Check, truncate_middle
from expost.eval.audit.judgements import Judgement
from expost.stats import intervals

MAX_QUERY_PROMPTS = 1000
MAX_REFERENCE_PROMPTS = 20_000
# A traffic prompt is uncovered if its nearest-neighbour similarity to the data is below this
# quantile of the nearest-neighbour similarities within the data.
BASELINE_QUANTILE = 0.05
MAX_UNCOVERED_RATE = 0.12


def check_coverage(judgements: list[Judgement], traffic: list[Text]) -> Check:
    """Estimate the proportion of `traffic` with no similar prompt in the data, by TF-IDF.

    Raises:
        InputError: If the data has fewer than `MIN_PROMPTS` distinct prompts.
    """
    rng = random.Random(0)
    prompts = {judgement.cluster_id: judgement.item.prompt for judgement in judgements}
    if len(prompts) < MIN_PROMPTS:
        raise InputError(
            f"--traffic needs at least {MIN_PROMPTS} prompts in the data; found {len(prompts)}."
        )
    data_keys = [get_prompt_key(prompt) for prompt in prompts.values()]
    references = rng.sample(data_keys, min(len(data_keys), MAX_REFERENCE_PROMPTS))
    queries = [
        get_prompt_key(prompt)
        for prompt in rng.sample(traffic, min(len(traffic), MAX_QUERY_PROMPTS))
    ]
    # In scripts written without spaces (Thai, Lao, CJK), every character is a token.
    token_pattern = r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+|^\W*$"
    vectorizer = TfidfVectorizer(token_pattern=token_pattern, sublinear_tf=True, dtype=np.float32)
    vectors = vectorizer.fit_transform(references + queries)
    reference_vectors = vectors[: len(references)]
    baseline_similarities = (reference_vectors[:MAX_QUERY_PROMPTS] @ reference_vectors.T).toarray()
    np.fill_diagonal(baseline_similarities, 0)
    max_similarities = (vectors[len(references) :] @ reference_vectors.T).toarray().max(1)
    exact_matches = list(set(queries) & set(data_keys))
    max_similarities[np.isin(np.array(queries, dtype=object), exact_matches)] = 1
    threshold = np.quantile(baseline_similarities.max(1), BASELINE_QUANTILE) - 1e-6
    uncovered_rate = intervals.compute_wilson_interval(max_similarities < threshold)
    least_covered = [queries[index] for index in max_similarities.argsort()[:MAX_EXAMPLES]]
    return Check(
        "coverage",
        f"share of traffic unlike any prompt in the data, where {BASELINE_QUANTILE:g} is usual",
        uncovered_rate,
        uncovered_rate.low > MAX_UNCOVERED_RATE,
        [{"where": "traffic", "prompt": truncate_middle(prompt)} for prompt in least_covered],
        {
            "traffic_used": len(queries),
            "traffic": len(traffic),
            "prompts_used": len(references),
            "prompts": len(prompts),
        },
    )
