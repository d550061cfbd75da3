import json
import random

import pytest

import expost
from expost.eval.audit import audit
from support import tiny
from support.mock_upstream import MockUpstream

TOPICS = "tax rent visa loan pension salary invoice budget refund mortgage".split()


def make_completion(rng):
    return f"{rng.getrandbits(32):08x} " + "word " * rng.randrange(30)


def make_clean_pairs(seed=0, count=400):
    rng = random.Random(seed)
    return [
        {
            "prompt": f"How do {' and '.join(rng.sample(TOPICS, 3))} work in case {seed}x{index}?",
            "response_a": make_completion(rng),
            "response_b": make_completion(rng),
            "winner": rng.choice(["a", "b", "a", "b", "tie"]),
        }
        for index in range(count)
    ]


def make_clean_rows(seed=0):
    """Return rows whose length and label are constant per prompt.

    A test that does not cluster by prompt would report a length bias.
    """
    rng, rows = random.Random(seed), []
    for number in range(60):
        text, label = make_completion(rng), rng.random() < 0.5
        rows += [
            {"prompt": f"q{number}", "completion": f"{text}{index}", "label": label}
            for index in range(9)
        ]
    return rows


def find_faults(data, **kwargs):
    return {check.kind for check in audit(data, **kwargs).findings}


def make_preferences(*ordered_pairs, **kwargs):
    return [
        {"prompt": "q", "response_a": a, "response_b": b, "winner": "a"} | kwargs
        for a, b in ordered_pairs
    ]


def test_clean_data_has_no_findings():
    for seed in range(25):
        traffic = make_clean_pairs(100 + seed, 200)
        assert not find_faults(
            make_clean_pairs(seed), test=make_clean_pairs(50 + seed, 50), traffic=traffic
        )
        assert not find_faults(make_clean_rows(seed))
    assert not find_faults(make_clean_pairs() + make_preferences("xy", "yz", "xz"))


def make_biased_pairs(choose_winner):
    return [
        pair | {"winner": choose_winner(pair)} if index % 3 == 0 else pair
        for index, pair in enumerate(make_clean_pairs())
    ]


@pytest.mark.parametrize(
    ("expected_fault", "data"),
    [
        (
            "length_bias",
            make_biased_pairs(lambda pair: "ab"[len(pair["response_a"]) < len(pair["response_b"])]),
        ),
        (
            "length_bias",
            [row | {"label": len(row["completion"]) < 60} for row in make_clean_rows()],
        ),
        ("position_bias", make_biased_pairs(lambda _: "b")),
        ("cycle", make_clean_pairs() + make_preferences("xy", "yz", "zx")),
        ("cycle", make_clean_pairs() + make_preferences("wx", "xy", "yz", "zw")),
        ("conflict", make_clean_pairs() + make_preferences("xy", "yx")),
        (
            "conflict",
            [
                *make_clean_rows(),
                make_clean_rows()[0] | {"label": not make_clean_rows()[0]["label"]},
            ],
        ),
        ("duplicate", make_clean_pairs() + make_clean_pairs()[:1]),
        (
            "rater_disagreement",
            [row | {"label": 0.3 + 0.4 * row["label"]} for row in make_clean_rows()],
        ),
        (
            "split_leak",
            [
                row | {"split": "test" if index < 5 else "train"}
                for index, row in enumerate(make_clean_rows())
            ],
        ),
    ],
)
def test_injected_fault_is_the_only_finding(expected_fault, data):
    (finding,) = json.loads(audit(data).json())["findings"]
    assert (
        finding["kind"] == expected_fault and finding["examples"][0]["where"] and finding["advice"]
    )
    assert finding["interval"][0] <= finding["size"] <= finding["interval"][1]


def test_votes_of_different_raters_are_not_conflicts_or_duplicates():
    first = [pair | {"Annotator ID": 1} for pair in make_clean_pairs()]
    assert not find_faults(first + [pair | {"Annotator ID": 2} for pair in first])
    flipped = [
        pair | {"Annotator ID": 2, "winner": {"a": "b", "b": "a"}.get(pair["winner"], "tie")}
        for pair in first
    ]
    assert find_faults(first + flipped) == {"rater_disagreement"}


def test_split_leak_size_is_the_proportion_of_test_rows():
    test = [*make_clean_pairs(1, 9), make_clean_pairs()[0] | {"response_a": "new"}]
    (finding,) = audit(make_clean_pairs(), test=test).findings
    assert (finding.kind, finding.size.value) == ("split_leak", 0.1)


def test_traffic_on_other_topics_is_uncovered():
    traffic = make_clean_pairs(1, 100) + [
        {"prompt": f"Write a poem about my cat {index}"} for index in range(50)
    ]
    (finding,) = audit(make_clean_pairs(), traffic=traffic).findings
    assert finding.kind == "coverage" and 1 / 3 <= finding.size.value < 0.45
    assert "poem" in finding.examples[0]["prompt"]


def test_cli_finds_leaks_between_files_and_escapes_html(tmp_path, cli):
    pairs = [pair | {"prompt": "<script>" + pair["prompt"]} for pair in make_clean_pairs()]
    files = [
        tiny.write_jsonl(tmp_path / "train.jsonl", pairs),
        tiny.write_jsonl(
            tmp_path / "test.jsonl", [pairs[0] | {"prompt": pairs[0]["prompt"].upper()}]
        ),
    ]
    result = cli("audit", *files, "--html", tmp_path / "audit.html")
    assert "found split_leak" in result.out and "test.jsonl, line 1" in result.out
    page = (tmp_path / "audit.html").read_text().lower()
    assert "&lt;script&gt;" in page and "<script" not in page
    assert json.loads(cli("audit", files[0], "--json").out)["findings"] == []


def test_mismatch_is_found_only_off_policy(tmp_path, cli, causal_backbone):
    low_entropy_model = str(tiny.save_causal_model(tmp_path / "sharp", initializer_range=0.5))
    text = "".join(f"question {index}\n" for index in range(60))
    (tmp_path / "prompts.txt").write_text(text)
    on_policy_rows = cli(
        "sample",
        tmp_path / "prompts.txt",
        "--generator",
        low_entropy_model,
        "--max-tokens",
        1,
        "--seed",
        99,
    ).rows
    on_policy_rows = [row | {"label": index % 2} for index, row in enumerate(on_policy_rows)]
    off_policy_rows = [row | {"completion": tiny.GOOD} for row in on_policy_rows]
    options = {"generator": low_entropy_model, "sampling": expost.Sampling(max_tokens=1, seed=0)}
    assert "mismatch" not in find_faults(on_policy_rows, **options)
    assert "mismatch" not in find_faults(off_policy_rows, source_model=low_entropy_model, **options)
    assert "mismatch" in find_faults(off_policy_rows, **options)
    assert "mismatch" in find_faults(off_policy_rows, source_model=str(causal_backbone), **options)


def test_mismatch_is_detected_with_a_server_generator():
    echo_server = MockUpstream()
    rows = [row | {"completion": row["prompt"]} for row in make_clean_rows()[::9]]
    assert "mismatch" not in find_faults(rows, generator=echo_server.url)
    assert "mismatch" in find_faults(make_clean_rows(), generator=echo_server.url)
    echo_server.stop()


def test_reward_scale_reports_logit_gaps_per_criterion(causal_scorer_directory):
    pairs = [
        {"prompt": f"question {index}", "chosen": tiny.GOOD, "rejected": tiny.WRONG}
        for index in range(30)
    ]
    true, polite = (
        check
        for check in audit(pairs, scorer=causal_scorer_directory).checks
        if check.kind == "reward_scale"
    )
    assert true.is_fault and true.details["median"] > 4 > polite.details["largest"]
    assert not polite.is_fault


def test_known_faults_are_found_in_public_datasets(public_data):
    assert "rater_disagreement" in find_faults(public_data / "dices" / "all.jsonl")
    diasafety = [public_data / "diasafety" / f"{part}.jsonl" for part in ("train", "test")]
    assert "split_leak" in find_faults(diasafety)
    assert "length_bias" in find_faults(public_data / "hh_harmless" / "train.jsonl")
