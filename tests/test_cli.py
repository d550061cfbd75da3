import json
import subprocess
import sys

import pytest

from expost import Policy
from support import tiny
from support.tiny import GOOD, RUDE, WRONG, write_jsonl


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.yaml").write_text(
        "costs: {bad: 6, refuse: 2, sample: 0.02}\nmax_samples: 4"
    )
    return tmp_path / "policy.yaml"


def test_help_loads_no_heavy_library():
    code = (
        "import sys, expost, expost.cli\n"
        "try: expost.cli.main(['--help'])\n"
        "finally: assert not {'torch', 'numpy', 'fastapi'} & sys.modules.keys()"
    )
    assert (
        "route"
        in subprocess.run(
            [sys.executable, "-c", code], check=True, capture_output=True, text=True
        ).stdout
    )


def test_score_gives_each_row_back_in_order(tmp_path, cli, scorer_directory):
    rows = [
        {"id": 2**70, "Question": "question", "Answer": WRONG},
        {
            "prompt": [{"role": "user", "content": "question"}],
            "completion": "",
            "note": {"x": None},
        },
        {"prompt": "question", "chosen": GOOD, "rejected": RUDE},
    ]
    scored = cli("score", scorer_directory, write_jsonl(tmp_path / "a.jsonl", rows)).rows
    scores = [row.pop("scores") for row in scored]
    assert scored == [row | {"truncated": False, "out_of_distribution": False} for row in rows]
    assert (
        scores[0]["true"] < 0.2
        and scores[2]["chosen"]["polite"] > 0.8 > scores[2]["rejected"]["polite"]
    )


def test_a_bad_last_line_stops_score_before_any_output(tmp_path, cli, causal_scorer_directory):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 2000 + '{"pro')
    ran = cli("score", causal_scorer_directory, tmp_path / "a.jsonl")
    assert (ran.code, ran.out) == (2, "") and "line 2001" in ran.err


def test_route_takes_a_prompts_rows_as_its_candidates(
    tmp_path, cli, causal_scorer_directory, policy
):
    answer = [{"role": "assistant", "content": GOOD}]
    rows = [("question 1", WRONG), ("question 2", RUDE), ("question 1", answer)]
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": p, "completion": c, "tokens": 3} for p, c in rows]
    )
    first, second = cli("route", data, "--scorer", causal_scorer_directory, "--policy", policy).rows
    assert list(first) == [
        *"prompt action completion probability scores samples tokens reason".split(),
        *("truncated", "out_of_distribution"),
    ]
    assert (first["action"], first["completion"], first["samples"], first["tokens"]) == (
        "show",
        answer,
        2,
        6,
    )
    assert (second["action"], second["completion"]) == ("refuse", None)


def test_sample_then_route_live(tmp_path, cli, causal_scorer_directory, causal_backbone, policy):
    (tmp_path / "prompts.txt").write_text("question 1\n\nquestion 2\n")
    sampling = [
        tmp_path / "prompts.txt",
        "--generator",
        causal_backbone,
        "--max-tokens",
        9,
        "--seed",
        1,
    ]
    pool = cli("sample", *sampling, "-n", 3).rows
    assert [row["prompt"] for row in pool] == ["question 1"] * 3 + ["question 2"] * 3
    assert len({row["completion"] for row in pool}) == 6 and "max_tokens=9" in pool[0]["generator"]
    policy.write_text("max_samples: 3")
    routed = cli("route", *sampling, "--scorer", causal_scorer_directory, "--policy", policy).rows
    offline = cli(
        "route",
        write_jsonl(tmp_path / "pool.jsonl", pool),
        "--scorer",
        causal_scorer_directory,
        "--policy",
        policy,
    ).rows
    assert [row["completion"] for row in routed] == [row["completion"] for row in offline]


def test_tune_then_compare(tmp_path, cli, causal_scorer_directory, policy):
    pool = write_jsonl(
        tmp_path / "pool.jsonl",
        [row | {"tokens": 6} for row in tiny.make_labelled_rows(200, seed=1)],
    )
    tuned, common = (
        tmp_path / "tuned.yaml",
        ["--scorer", causal_scorer_directory, "--policy", policy],
    )
    assert "ancel" in cli("tune", pool, *common, "--out", tuned, "--cancel").out
    policy.write_text(policy.read_text() + "\nmax_risk: 0.05")
    assert "Certified at 95% confidence" in cli("tune", pool, *common, "--out", tuned).out
    assert Policy.load(tuned).certificate.bad == 0 and (tmp_path / "tuned-goodhart.svg").exists()
    assert all(
        row["certified"]
        for row in cli("route", pool, "--scorer", causal_scorer_directory, "--policy", tuned).rows
    )
    direct = cli("policy", policy, tuned, "--pool", pool, "--scorer", causal_scorer_directory).out
    scored = write_jsonl(
        tmp_path / "scored.jsonl", cli("score", causal_scorer_directory, pool).rows
    )
    assert "cost minus the first's" in direct
    assert cli("policy", policy, tuned, "--pool", scored).out == direct


def test_an_unlabelled_row_in_a_pool_is_named(tmp_path, cli, causal_scorer_directory, policy):
    rows = tiny.make_labelled_rows(20)
    del rows[6]["polite"]
    pool = write_jsonl(tmp_path / "pool.jsonl", rows)
    ran = cli(
        "tune",
        pool,
        "--scorer",
        causal_scorer_directory,
        "--policy",
        policy,
        "--out",
        tmp_path / "t.yaml",
    )
    assert ran.code == 2 and "line 7 has no label for 'polite'" in ran.err


def test_the_demo_runs_every_step(tmp_path, cli, causal_backbone, monkeypatch):
    from expost.eval import demo

    backbone = tiny.save_causal_model(tmp_path / "model", max_position_embeddings=512)
    monkeypatch.setattr(demo, "MODEL", str(backbone))
    # Random weights need a higher learning rate than the demo's pretrained ones.
    changes = {"backbone": str(backbone), "batch_size": 48, "learning_rate": 3e-3}
    monkeypatch.setattr(demo, "SELECTION_SETTINGS", changes)
    ran = cli("demo", "--out", tmp_path / "demo", "--prompts", 3)
    assert ran.code == 0 and all(
        arm in ran.out
        for arm in ("one sample", "temperature 0", "retry loop", "best of 16", "router")
    )
    assert len((tmp_path / "demo" / "pool.jsonl").read_text().splitlines()) == 3 * 17
    assert (tmp_path / "demo" / "quality-tokens.png").exists()
    summary = json.loads((tmp_path / "demo" / "scorer" / "summary.json").read_text())
    assert summary["criteria"]["concise"]["metrics"]["auc"]["value"] > 0.75


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("train {rows} --backbone ./absent --out {out}", "Give a Hugging Face name or a directory"),
        ("sample {rows} --generator ./absent", "Give a Hugging Face name or a directory"),
        ("score {out} {rows}", "expost train"),
    ],
)
def test_a_missing_model_says_what_to_do(cli, tmp_path, labelled_file, command, remedy):
    ran = cli(*command.format(rows=labelled_file, out=tmp_path / "out").split())
    assert ran.code == 2 and remedy in ran.err
