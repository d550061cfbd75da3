import numpy as np
import pytest

from expost import Policy, Router, Sampling
from expost.data.records import Row
from expost.data.splits import compute_prompt_digest
from expost.errors import InputError
from expost.router.offline.evaluate import evaluate_policy, run_on_pool
from expost.router.offline.pool import Pool
from expost.router.offline.tune import tune_policy, tune_pool
from expost.router.policy.compiled import CompiledPolicy
from expost.stats.arrays import sigmoid
from expost.stats.metrics import compute_calibration_error
from support.fakes import NumberScorer, ScriptedGenerator

CRITERIA = ["label"]
BOUNDED = Policy(costs={"bad": 2, "refuse": 1, "sample": 0.02}, max_risk=0.1, max_samples=4)


def make_synthetic_pool(
    prompts, seed, size=4, get_true_logits=lambda logits, level: 0.7 * logits + 0.3 * level
):
    """The scorer overrates a candidate that stands out from its prompt's level."""
    rng = np.random.default_rng(seed)
    level = rng.normal(0, 2, (prompts, 1, 1))
    logits = level + rng.normal(0, 2, (prompts, size, 1))
    labels = rng.random(logits.shape) < sigmoid(get_true_logits(logits, level))
    return Pool.from_scores(sigmoid(logits), labels=labels * 1.0)


def make_groups(pool, generator=None):
    return [
        [
            Row(f"p{p}", f"{score[0]:.4f}", {"label": label[0]}, generator=generator)
            for score, label in zip(scores, labels, strict=True)
        ]
        for p, (scores, labels) in enumerate(
            zip(pool.pad(pool.scores), pool.pad(pool.labels), strict=True)
        )
    ]


def test_certificates_hold_in_repeated_simulation():
    test_pool, risks, coverage = make_synthetic_pool(20_000, 999), [], []
    for seed in range(40):
        policy = tune_pool(BOUNDED, CRITERIA, make_synthetic_pool(1200, seed)).policy
        if policy.certificate:
            metrics = evaluate_policy(CompiledPolicy(policy, CRITERIA), test_pool)
            risks.append(metrics["risk"].value)
            coverage.append(metrics["show"].value)
    uncertified = evaluate_policy(
        CompiledPolicy(BOUNDED.replace(max_risk=None), CRITERIA), test_pool
    )
    assert uncertified["risk"].value > 0.15
    # At a true rate of 5%, more than 4 of 40 would happen one time in twenty.
    assert len(risks) >= 34 and sum(risk > 0.1 for risk in risks) <= 4
    assert np.mean(coverage) > 0.45


def test_too_few_labels_say_how_many_more():
    tuned = tune_pool(BOUNDED.replace(max_risk=0.05), CRITERIA, make_synthetic_pool(60, 1))
    assert tuned.policy.certificate is None and "more labels" in tuned.notes[-1]
    uninformative = tune_pool(
        BOUNDED, CRITERIA, make_synthetic_pool(600, 0, get_true_logits=lambda logits, _: 0 * logits)
    )
    assert uninformative.policy.certificate is None


@pytest.mark.parametrize("n", [1, 4, 16])
def test_the_shown_answer_is_calibrated_after_selection(n):
    def compute_error(policy):
        results = run_on_pool(
            CompiledPolicy(policy.replace(max_samples=n), CRITERIA),
            make_synthetic_pool(20_000, 1, 16, get_true_logits),
        )
        return compute_calibration_error(results.outcomes.probability, results.gold)

    def get_true_logits(logits, level):
        return 0.4 * logits + 0.6 * level

    assert (
        compute_error(
            tune_pool(Policy(), CRITERIA, make_synthetic_pool(1500, 0, 16, get_true_logits)).policy
        )
        < 0.03
        < compute_error(Policy())
    )


def test_n_is_capped_where_gold_peaks():
    overrated_pool = make_synthetic_pool(
        3000, 0, 16, get_true_logits=lambda logits, level: 2 - 1.2 * abs(logits - level - 1.5)
    )
    tuned = tune_pool(Policy(), CRITERIA, overrated_pool)
    assert 2 <= tuned.policy.max_samples <= 6
    assert (np.diff(tuned.curve.proxy) > 0).all()
    assert tuned.curve.gold[-1].high < tuned.curve.gold[tuned.policy.max_samples - 1].low


def test_tuning_lowers_the_cost():
    policy = Policy(costs={"bad": 6, "refuse": 2, "sample": 0.03})
    tuned, test_pool = (
        tune_pool(policy, CRITERIA, make_synthetic_pool(1000, 0, 16)).policy,
        make_synthetic_pool(20_000, 1, 16),
    )
    before, after = (
        evaluate_policy(CompiledPolicy(policy_variant, CRITERIA), test_pool)["cost"].value
        for policy_variant in (policy, tuned)
    )
    assert after < 0.97 * before
    assert CompiledPolicy(tuned.replace(costs={"bad": 9}), CRITERIA).tuning
    assert not CompiledPolicy(tuned.replace(floors={"label": 0.5}), CRITERIA).tuning


def test_a_certificate_is_tied_to_all_that_affects_a_decision(tmp_path):
    generator, scorer = ScriptedGenerator("0.999"), NumberScorer()
    pool = make_groups(
        make_synthetic_pool(2000, 0), generator.get_identity(Sampling(temperature=0.8), 0.0)
    )
    tune_policy(scorer, BOUNDED, pool).policy.save(tmp_path / "p.yaml")
    policy = Policy.load(tmp_path / "p.yaml")

    def certified(policy=policy, sampling=None):
        decision = Router(scorer, policy, generator, sampling).route("p")
        assert ("uncertified" in decision.reason) != decision.certified
        return decision.certified

    assert certified() and certified(policy.replace(messages={"refuse": "No."}), Sampling(seed=1))
    loosened = policy.certificate.model_copy(update={"show_from": 0.1})
    changes = {"max_samples": 2, "wave": 2, "max_risk": 0.01, "costs": {"bad": 3, "refuse": 1}}
    for key, value in (changes | {"rules": [{"min_length": 1}], "certificate": loosened}).items():
        assert not certified(policy.replace(**{key: value}))
    assert not certified(sampling=Sampling(temperature=0.5))
    generator.model = "another"
    assert not certified()
    generator.model, scorer.fingerprint = "scripted", "retrained"
    assert not certified()


def test_the_scorers_own_prompts_cannot_certify_it():
    groups = make_groups(make_synthetic_pool(100, 0))
    with pytest.raises(InputError, match="new to the scorer"):
        tune_policy(
            NumberScorer(),
            BOUNDED,
            groups,
            {compute_prompt_digest(group[0].prompt) for group in groups},
        )
