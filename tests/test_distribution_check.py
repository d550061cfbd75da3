"""The scorer flags unfamiliar input, and caps its scores."""

import asyncio
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import expost
from expost import Scorer
from expost.data.records import Row
from expost.errors import InputError
from expost.scorer.distribution.check import FILE_NAME, DistributionCheck, DistributionRecord
from expost.scorer.distribution.fit import estimate_cutoff, fit_distribution_check
from expost.scorer.distribution.ngrams import extract_ngrams
from support import tiny

STORED = Path(__file__).with_name("stored")
PRODUCTS = "lamp kettle jacket router blender backpack monitor chair".split()
EXCHANGES = [
    ("Can I get a refund for my {}?", "Yes, you can return the {} within 30 days for a refund."),
    ("Where is my {}? I ordered it last week.", "Your {} has shipped, and will arrive on Monday."),
    ("My {} arrived broken. What should I do?", "I am sorry. We will send you a new {} today."),
    ("How long is the warranty on the {}?", "The {} has a warranty of two years."),
]
PROMPT, ANSWER = (text.format("lamp") for text in EXCHANGES[0])
UNFAMILIAR_TEXTS = {
    "gibberish": "xqzv plorth wuggle snarfk dibble zzkt",
    "repetition": "refund refund refund refund",
    "code": "def add(a, b):\n    return a + b",
    "german": "Ich möchte wissen, wann meine Bestellung ankommt.",
    "chinese": "我想知道我的订单什么时候到",
    "off topic": "Which painter founded the cubist movement in Paris?",
}


def make_support_rows(count, seed=0, format_prompt=str):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        product = rng.choice(PRODUCTS)
        prompt, answer = (text.format(product) for text in rng.choice(EXCHANGES))
        rows.append(Row(format_prompt(f"{prompt} Order {rng.randrange(10**5)}."), answer))
    return rows


def flag_rows(check, rows):
    return check.flag_candidates([(row.prompt, row.completion) for row in rows])


@pytest.fixture(scope="module")
def check():
    return fit_distribution_check(make_support_rows(200))


@pytest.fixture(scope="module")
def scorer(causal_scorer_directory):
    return Scorer.load(causal_scorer_directory, "float32")


@pytest.mark.parametrize("kind", UNFAMILIAR_TEXTS)
def test_prompt_and_candidate_are_examined_separately(check, kind):
    text = UNFAMILIAR_TEXTS[kind]
    flags = check.flag_candidates([(PROMPT, ANSWER), (text, ANSWER), (PROMPT, text)])
    assert flags.tolist() == [False, True, True]


def test_small_variations_of_templated_data_pass(check):
    variations = [
        ("can i get a refund for my lamp", ANSWER),
        ("Can I get a refund for my espresso machine?", ANSWER.replace("lamp", "espresso machine")),
        ("Hi, where is my kettle?", "Your kettle will arrive on Friday."),
        (PROMPT, ANSWER + " \N{SLIGHTLY SMILING FACE}"),
        ("I would like a refund for my lamp please", "Yes, you can return it."),
        (PROMPT, ""),
    ]
    assert check.flag_candidates(variations).tolist() == [False] * len(variations)


@pytest.mark.parametrize("prompt_count", [10, 30, 300])
def test_false_alarms_are_rare_at_any_size(prompt_count):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 8))) for _ in range(3000)]

    def make_text():
        return " ".join(words[rank % 3000] for rank in rng.zipf(1.2, rng.integers(4, 30)))

    test = [Row(make_text(), make_text()) for _ in range(300)]
    rates = []
    for _ in range(600 // prompt_count):
        rows = [Row(make_text(), make_text()) for _ in range(prompt_count)]
        rates.append(flag_rows(fit_distribution_check(rows), test).mean())
    assert np.mean(rates) <= 0.03


@pytest.mark.parametrize("count", [10, 50, 500])
def test_cutoff_has_its_nominal_rate_on_an_exponential_tail(count):
    rng = np.random.default_rng(0)
    cutoffs = [estimate_cutoff(rng.exponential(size=count), 0.01) for _ in range(3000)]
    assert np.exp(-np.array(cutoffs)).mean() == pytest.approx(0.01, rel=0.15)


def test_prefixes_of_a_familiar_answer_pass_and_long_gibberish_does_not(check):
    prefixes = [(PROMPT, ANSWER[:length]) for length in range(len(ANSWER))] + [(PROMPT, "Hmm, we")]
    assert not check.flag_candidates(prefixes, [False] * len(prefixes)).any()
    gibberish = UNFAMILIAR_TEXTS["gibberish"]
    unfamiliar = [(PROMPT, f"{gibberish} {gibberish[::-1]}"), (gibberish, "")]
    assert check.flag_candidates(unfamiliar, [False, False]).all()


def test_shared_instructions_neither_hide_a_question_nor_are_stored():
    instructions = "Answer politely as an agent of Northwind, whose discount code is zebra. " * 2
    formats = [
        lambda text: [
            {"role": "system", "content": instructions},
            {"role": "user", "content": text},
        ],
        lambda text: f"{instructions}\n\n{text}",
    ]
    for format_prompt in formats:
        check = fit_distribution_check(make_support_rows(100, format_prompt=format_prompt))
        prompts = [format_prompt(PROMPT), format_prompt(UNFAMILIAR_TEXTS["off topic"])]
        assert check.flag_candidates([(text, ANSWER) for text in prompts]).tolist() == [False, True]
        assert not check.counts["prompt"].get_counts(extract_ngrams(["zebra"]).hashes[:1]).any()


def test_a_new_context_passes_where_contexts_repeat():
    def make_rows(context_count, seed):
        rng, rows = random.Random(seed), []
        for _ in range(context_count):
            context = " ".join(f"w{rng.randrange(10**5)}" for _ in range(40))
            rows += make_support_rows(5, rng.random(), f"{context}\n\n{{}}".format)
        return rows

    check, test = fit_distribution_check(make_rows(30, seed=0)), make_rows(30, seed=1)
    assert flag_rows(check, test).mean() <= 0.05
    context = test[0].prompt.splitlines()[0]
    assert check.flag_candidates([(f"{context}\n\n{UNFAMILIAR_TEXTS['german']}", ANSWER)]).all()


def test_the_text_of_one_prompt_leaves_no_trace_in_the_counts():
    rows = make_support_rows(50)
    rows += [Row("Order for Bjørk Qvux today.", "Yes, Bjørk Qvux can return it.")] * 3
    for counts in fit_distribution_check(rows).counts.values():
        assert not counts.get_counts(extract_ngrams(["bjørk qvux"]).hashes[:3]).any()
        assert counts.get_counts(extract_ngrams(["lamp"]).hashes[:1]).all()


@given(st.lists(st.tuples(st.text(st.characters()), st.text(st.characters())), min_size=1))
def test_a_flag_does_not_depend_on_the_batch(check, candidates):
    separate = [check.flag_candidates([candidate])[0] for candidate in candidates]
    assert check.flag_candidates(candidates).tolist() == separate


def test_flagged_scores_are_capped_in_every_way_of_scoring(scorer):
    unchecked = Scorer(scorer.manifest, scorer.renderer, scorer.engine)
    base_rates = np.array([head.base_rate for head in scorer.manifest.criteria.values()])

    def score_all_ways(model, prompt):
        candidates = [(prompt, tiny.GOOD), (prompt, "right")]
        results = [
            model.score_candidates(candidates, finished=[True, False]),
            asyncio.run(model.score_async(candidates, None, [True, False])),
        ]
        finals, prefix_scores = model.score_prefixes([Row(prompt, tiny.GOOD)], every=1)
        flags = np.concatenate([result.out_of_distribution for result in [*results, finals]])
        scores = [result.scores for result in [*results, finals]]
        return np.concatenate(scores + prefix_scores), flags

    for prompt, is_flagged in [(UNFAMILIAR_TEXTS["german"], True), ("question 7 7", False)]:
        scores, flags = score_all_ways(scorer, prompt)
        expected = score_all_ways(unchecked, prompt)[0] * (base_rates if is_flagged else 1)
        np.testing.assert_allclose(scores, expected, atol=1e-5)
        assert (flags == is_flagged).all()


def test_score_prints_the_flag_for_rows_and_pairs(cli, causal_scorer_directory, tmp_path):
    records = [
        {"prompt": "question 7 7", "completion": tiny.GOOD},
        {"prompt": "question 7 7", "chosen": tiny.GOOD, "rejected": "right " * 12},
        {"prompt": UNFAMILIAR_TEXTS["code"], "completion": tiny.GOOD},
    ]
    result = cli("score", causal_scorer_directory, tiny.write_jsonl(tmp_path / "a.jsonl", records))
    assert [row["out_of_distribution"] for row in result.rows] == [False, True, True]
    assert "2 rows are unlike the scorer's data" in result.err


def test_an_earlier_scorer_lacks_the_check_until_it_is_calibrated(cli, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_labelled_rows(20, seed=9))
    result = cli("score", STORED / "scorer", data, "--dtype", "float32")
    assert "has no distribution check" in result.err
    assert not any(row["out_of_distribution"] for row in result.rows)

    out, fingerprints = tmp_path / "out", set()
    criteria = Scorer.load(STORED / "scorer", "float32").criteria
    for has_check, source in [(True, STORED / "scorer"), (False, out)]:
        data = tiny.make_labelled_rows(20, seed=10 + has_check)
        expost.calibrate(source, data, out, criteria, dtype="float32", distribution_check=has_check)
        scorer = Scorer.load(out, "float32")
        assert scorer.has_distribution_check == (out / FILE_NAME).exists() == has_check
        fingerprints.add(scorer.fingerprint)
    assert len(fingerprints) == 2


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"PK")])
def test_a_damaged_check_is_an_error(causal_scorer_directory, tmp_path, damage):
    directory = shutil.copytree(causal_scorer_directory, tmp_path / "scorer")
    damage(directory / FILE_NAME)
    with pytest.raises(InputError, match=f"{FILE_NAME} is damaged"):
        Scorer.load(directory)


def test_the_stored_check_opens_and_flags_as_it_did():
    directory = STORED / "distribution"
    record = DistributionRecord.model_validate_json((directory / "record.json").read_bytes())
    check = DistributionCheck.read(directory, record)
    assert not flag_rows(check, make_support_rows(20, seed=1)).any()
    assert check.flag_candidates([(PROMPT, text) for text in UNFAMILIAR_TEXTS.values()]).all()
