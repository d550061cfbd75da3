"""`expost evaluate`: paired metrics, the rows that may test a scorer, and the exit code."""

import itertools
import json

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import expost
from expost import Policy, Scorer
from expost.errors import InputError
from expost.eval.comparison.metrics import compare_rows, compute_best_of_n
from expost.router.offline.compare import compare_on_pool
from expost.router.policy.config import Costs
from support import tiny

ROWS = [
    row | {"topic": "ab"[index // 4 % 2], "system": f"model{index % 2}"}
    for index, row in enumerate(tiny.make_labelled_rows(30, seed=1))
]
POLICY = Policy(costs=Costs(bad=10, refuse=2, sample=0.1), max_samples=4)


@pytest.fixture(scope="module")
def weak_scorer_directory(session_directory, causal_backbone):
    """A scorer that was trained on constant text, with prompts of its own."""
    rows = [row | {"completion": "so"} for row in tiny.make_labelled_rows(30, seed=2)]
    tiny.train(rows, session_directory / "weak-scorer", causal_backbone, epochs=1)
    return session_directory / "weak-scorer"


@pytest.fixture
def scorers(causal_scorer_directory, weak_scorer_directory):
    return [causal_scorer_directory, weak_scorer_directory]


def find_metric(comparison, name, criterion=None, group=None):
    key = name, criterion, group
    matches = [
        item for item in comparison.metrics if (item.metric, item.criterion, item.group) == key
    ]
    return matches[0] if matches else None


def test_best_of_n_is_the_mean_over_all_subsets():
    rng = np.random.default_rng(0)
    prompt_ids = rng.permutation([0] * 5 + [1] * 2 + [2])
    scores, labels = rng.random(8), rng.random(8)
    expected = []
    for prompt_id, n in ((1, 2), (0, 3)):
        subsets = itertools.combinations(np.flatnonzero(prompt_ids == prompt_id), n)
        expected.append(np.mean([labels[max(subset, key=scores.item)] for subset in subsets]))
    np.testing.assert_allclose(compute_best_of_n(scores[None], labels, prompt_ids, 3), [expected])


def test_pairing_detects_a_loss_that_separate_intervals_hide():
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.1, 0.9, 300)
    labels = (rng.random(300) < scores).astype(float)
    worse_scores = scores - 0.01 * (2 * labels - 1)
    loss = next(compare_rows(np.array([scores, worse_scores]), labels, np.arange(300), 1))
    assert loss.values[1].low < loss.values[0].high
    assert loss.is_regression(1, tolerance=0) and not loss.is_regression(1, tolerance=0.1)


def test_metrics_match_independent_values_overall_and_by_group(scorers):
    comparison = expost.evaluate(scorers, ROWS, policy=POLICY, by="topic")
    for index, directory in enumerate(scorers):
        for group in (None, "b"):
            rows = [row for row in ROWS if group in (None, row["topic"])]
            candidates = [(row["prompt"], row["completion"]) for row in rows]
            scores = Scorer.load(directory).score_many(candidates)[:, 1]
            labels = [row["polite"] for row in rows]
            expected = {"log_loss": log_loss(labels, scores), "auc": roc_auc_score(labels, scores)}
            for name, value in expected.items():
                metric = find_metric(comparison, name, "polite", group)
                assert metric.values[index].value == pytest.approx(value, abs=2e-3)
            cost = compare_on_pool({"p": POLICY}, rows, directory)["p"]["cost"]
            assert find_metric(comparison, "cost", None, group).values[index] == pytest.approx(cost)
    assert any("in cost" in sentence for sentence in comparison.regressions)


@pytest.mark.filterwarnings("error:constrained_layout not applied")
def test_only_a_regression_from_the_first_scorer_fails(scorers, cli, tmp_path):
    options = ["--data", tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), "--fail-on-regression"]
    result = cli("evaluate", *scorers, *options, "--out", tmp_path / "plot.png")
    assert result.code == 3 and "in true: log loss" in result.out and "best of 4" in result.out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    result = cli("evaluate", scorers[1], scorers[1], scorers[0], *options, "--json")
    _, same, better = json.loads(result.out)["metrics"][:3]
    assert result.code == 0 and same["difference_interval"] == [0, 0]
    assert better["metric"] == "log_loss" and better["difference_interval"][1] < 0


def test_prompts_that_any_scorer_learned_from_are_left_out(scorers):
    seen_rows = tiny.make_labelled_rows(30, seed=2)
    comparison = expost.evaluate(scorers, seen_rows + ROWS)
    # Only the test split of its training data is new to the second scorer.
    assert len(ROWS) < find_metric(comparison, "log_loss", "true").count <= len(ROWS) + 32
    assert "trained or calibrated on" in comparison.notes[0]
    with pytest.raises(InputError, match="--include-seen"):
        expost.evaluate(scorers, seen_rows[:8])
    comparison = expost.evaluate(scorers, seen_rows[:8], include_seen=True)
    assert find_metric(comparison, "log_loss", "true").count == 8


def test_only_random_rows_with_the_most_trusted_labels_count(scorers):
    rows = [row | {"label_source": "judge"} for row in ROWS]
    for row in rows[:40]:
        row["label_sources"] = {"true": "human"}
    for row in rows[:4]:
        row["selected_by"] = "escalation"
    comparison = expost.evaluate(scorers[0], rows, policy=POLICY, by="system")
    counts = [find_metric(comparison, "log_loss", name).count for name in ("true", "polite")]
    assert counts == [36, 116] and "polite: the labels were made by a judge" in str(
        comparison.notes
    )
    assert find_metric(comparison, "cost").count == 9
    assert find_metric(comparison, "cost", None, "model0") is None


def test_pairs_give_an_accuracy_and_group_names_stay_text(scorers):
    pairs = [
        {"prompt": f"so {index}", "chosen": tiny.GOOD, "rejected": tiny.WRONG, "topic": "<b>"}
        for index in range(5)
    ]
    comparison = expost.evaluate(scorers, pairs, by="topic")
    assert find_metric(comparison, "pair_accuracy").values[0].value == 1
    assert "&lt;b&gt;" in comparison.to_report().html()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "topik"}, "Did you mean 'topic'"),
        ({"criteria": ["fine:true"]}, "no criterion is in the data and in every scorer"),
        ({"policy": [POLICY] * 3}, "given 3 times"),
        ({"policy": [POLICY, Policy()]}, "same costs"),
        ({"policy": POLICY, "criteria": ["true"]}, "needs rows with labels for true, polite"),
    ],
)
def test_invalid_options_are_named(scorers, options, message):
    with pytest.raises(InputError, match=message):
        expost.evaluate(scorers, ROWS, **options)
