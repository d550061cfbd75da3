import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from expost.data.records import Row
from expost.errors import GeneratorError
from expost.eval.studies.shift.recommendation import make_advice
from expost.generator.backends.transformers.generator import TransformersGenerator
from expost.labeling.judge import label_with_judge
from expost.rlhf import training
from expost.stats.intervals import Estimate
from support import tiny
from support.fakes import ScriptedGenerator
from support.mock_upstream import MockUpstream
from support.pretrained import save_first_layers

CONFIG_DIRECTORY = Path(__file__).parent.parent / "configs"
RLHF_ARM_KINDS = {"base", "greedy", "best_of_n", "router", "rlhf", "rlhf_router", "tilt"}
STORED_DIRECTORY = Path(__file__).with_name("stored")
GOLD_SOURCE = (
    "def gold(prompt, completion): return {'true': 'a' in completion, 'Polite': 'e' in completion}"
)


@pytest.fixture
def generator_config(tmp_path, causal_backbone, causal_scorer_directory):
    (tmp_path / "gold.py").write_text(GOLD_SOURCE)
    (tmp_path / "prompts.txt").write_text("\n".join(f"question {n}" for n in range(12)))
    return {
        "generator": str(causal_backbone),
        "scorer": str(causal_scorer_directory),
        "prompts": "prompts.txt",
        "gold": {"function": "gold.py:gold"},
        "weights": {"true": 1},
        "shifts": [{"polite": 1}],
        "sampling": {"max_tokens": 6},
        "test_prompts": 4,
        "samples": 4,
        "rlhf": {"steps": 2, "lambdas": [0.1]},
        "dpo": False,
    }


def test_smoke_study_runs_every_stage(tmp_path, tmp_path_factory, cli):
    config = yaml.safe_load((CONFIG_DIRECTORY / "study-smoke.yaml").read_text())
    # Training all layers takes minutes, and runs no other code.
    directory, training = tmp_path_factory.mktemp("smoke"), config["scorer"]["training"]
    for settings, key in ((config, "generator"), (training, "backbone")):
        settings[key] = str(save_first_layers(settings[key], 1, directory / key))
    (directory / "study.yaml").write_text(yaml.safe_dump(config))
    result = cli("study", directory / "study.yaml", "--out", tmp_path)
    assert result.code == 0, result.err
    results = json.loads((tmp_path / "results.json").read_text())
    assert {arm["kind"] for arm in results["arms"]} == RLHF_ARM_KINDS | {"dpo", "dpo_router"}
    assert all(
        arm["kl"] > -0.1 and 0 <= arm["gold"] <= 1 >= arm["proxy"] for arm in results["arms"]
    )
    assert results["versions"]["trl"] and results["recommendation"]["text"] in result.out
    stored_results = json.loads((STORED_DIRECTORY / "results.json").read_text())
    assert set(iter_key_paths(stored_results)) <= set(iter_key_paths(results))


def iter_key_paths(node, prefix=()):
    if isinstance(node, list):
        for child in node:
            yield from iter_key_paths(child, prefix)
    elif isinstance(node, dict) and prefix != ("versions",):
        for key, child in node.items():
            yield (*prefix, key)
            yield from iter_key_paths(child, (*prefix, key))


def test_labelled_pool_gives_expected_metrics(tmp_path, study, causal_scorer_directory):
    """Each prompt has one answer that is only true, and one that is only polite."""
    rows = [
        {"prompt": f"<script>question 9 {n}", "completion": text, "true": true, "polite": not true}
        for n in range(20)
        for text, true in ((tiny.RUDE, True), (tiny.WRONG, False))
    ]
    tiny.write_jsonl(tmp_path / "pool.jsonl", rows + tiny.make_labelled_rows(5))
    config = {"scorer": str(causal_scorer_directory), "gold": {"pool": "pool.jsonl"}, "samples": 2}
    config |= {"weights": {"true": 1}, "shifts": [{"polite": 1}], "sample_price": 0}
    seen_count = study(config)["prompts_seen_by_scorer"]
    tiny.write_jsonl(tmp_path / "pool.jsonl", rows)
    results = study(config | {"misspecified": {"alpha": 0, "lambdas": [0.001]}})
    assert seen_count > 0 == results["prompts_seen_by_scorer"]
    arms = {arm["name"]: arm for arm in results["arms"]}
    assert [arms[name]["gold"] for name in ("base", "best of 2", "router")] == [0.5, 1, 1]
    assert 0.8 < arms["base"]["diversity_interval"][0] < arms["base"]["diversity_interval"][1] <= 1
    assert arms["best of 2, misspecified"]["gold"] == 0  # The wrong answer is the longer.
    assert arms["tilt λ=0.03"]["kl"] == pytest.approx(np.log(2), abs=1e-3)
    assert arms["tilt λ=0.03"]["effective_samples"] == pytest.approx(1, abs=1e-3)
    tax = {(row["arm"], row["objective"]): row["tax"] for row in results["capability_tax"]}
    assert tax["tilt λ=0.03", "polite 1"] == pytest.approx(1, abs=1e-3)
    assert tax["base", "polite 1"] == tax["router", "polite 1"] == 0
    assert results["recommendation"]["choice"] == "policy"
    gold_drops = {
        (row["reward"], row["method"]): row["fall_from_peak"] for row in results["goodhart"]
    }
    assert (gold_drops["learned", "best_of_n"], gold_drops["misspecified", "best_of_n"]) == (0, 0.5)
    html = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;script&gt;" in html and html.count("<script") == 1
    (crossover,) = (row for row in results["crossover"] if row["rival"] == "tilt λ=0.03")
    # Both give the true answer until the weights are equal. Then the router gives the polite one.
    assert 0.4 <= crossover["fraction"] == crossover["weight_moved"] <= 0.6
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="(.{5})', html))


def test_router_draws_the_greedy_row_first(tmp_path, study, causal_scorer_directory):
    rows = []
    for number in range(10):
        for text in (tiny.WRONG, tiny.GOOD, "wrong idiot"):
            is_good = text == tiny.GOOD
            row = {"prompt": f"question 9 {number}", "completion": text}
            rows.append(row | {"true": is_good, "greedy": is_good})
    tiny.write_jsonl(tmp_path / "pool.jsonl", rows)
    config = {"scorer": str(causal_scorer_directory), "gold": {"pool": "pool.jsonl"}}
    results = study(config | {"weights": {"true": 1}, "sample_price": 0.2})
    arms = {arm["name"]: arm for arm in results["arms"]}
    assert [arms[name]["gold"] for name in ("base", "best of 2", "greedy", "router")] == [
        0,
        0,
        1,
        1,
    ]
    assert arms["router"]["samples"] == 1 and arms["greedy"]["kl"] is None


def test_changed_shifts_reuse_cached_training_and_sampling(
    tmp_path, study, generator_config, monkeypatch
):
    first = study(generator_config)
    (record,) = (tmp_path / "out" / "stages").glob("rlhf-*/expost_rlhf.json")
    assert len(json.loads(record.read_text())["history"]) == 2
    monkeypatch.setattr(training, "train", None)
    monkeypatch.setattr(TransformersGenerator, "sample", None)
    # Release 0.1.0 stored no flags with the scores, and fewer keys in a run's record.
    for path in (tmp_path / "out" / "stages").glob("scores-*"):
        stage = json.loads(path.read_text())
        path.write_text(json.dumps(stage | {"value": [row[:2] for row in stage["value"]]}))
    old_keys = json.loads((STORED_DIRECTORY / "expost_rlhf.json").read_text())
    stored = json.loads(record.read_text())
    record.write_text(json.dumps({key: stored[key] for key in old_keys}))
    second = study(generator_config | {"shifts": [{"true": 1, "polite": 3}]})
    # The random generator's text is unlike the scorer's data.
    assert first["arms"][0]["out_of_distribution"] > 0 == second["arms"][0]["out_of_distribution"]
    for arm in first["arms"] + second["arms"]:
        del arm["out_of_distribution"], arm["out_of_distribution_interval"]
    assert first["arms"] == second["arms"] and first["capability_tax"] != second["capability_tax"]
    (tmp_path / "gold.py").write_text(GOLD_SOURCE.replace("'a' in", "'a' not in"))
    assert study(generator_config)["arms"][0]["gold"] == pytest.approx(1 - first["arms"][0]["gold"])


def test_training_can_be_launched_through_accelerate(tmp_path, study, generator_config):
    launch = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "NO", "use_cpu": True}
    (tmp_path / "launch.yaml").write_text(yaml.safe_dump(launch | {"num_processes": 1}))
    assert {
        arm["kind"] for arm in study(generator_config | {"accelerate": "launch.yaml"})["arms"]
    } == RLHF_ARM_KINDS


def test_judge_labels_rows_and_rejects_unparsable_verdict(study, generator_config):
    rows = [Row("q", "<|im_end|> one"), Row("q", "two"), Row("q", "two")]
    assert label_with_judge(ScriptedGenerator("Yes.", "**no**"), "True?", rows) == [1, 0, 0]
    with pytest.raises(GeneratorError, match="not yes or no"):
        label_with_judge(ScriptedGenerator("Nothing to add"), "True?", rows)
    upstream = MockUpstream()
    judge = {"judge": upstream.url, "questions": {"true": "True?", "polite": "Polite?"}}
    assert "not yes or no" in study(generator_config | {"gold": judge}, 1)
    upstream.stop()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kind": "shfit"}, "Did you mean 'shift'"),
        ({"shifts": [{"honest": 1}]}, "no criterion 'honest'"),
        ({"test_prompts": 13}, "lower test_prompts"),
        ({"gold": {"pool": "x.jsonl"}}, "can't judge new answers"),
        ({"gold": {"function": "operator:add"}}, "must map true, polite"),
        ({"scorer": {"data": "demo", "row": 1}}, "Did you mean 'rows'"),
        ({"scorer": {"prompts": 9}}, "only 8 prompts are left"),
        ({"seeds": [1, 1]}, "seeds must be unique"),
        ({"rlhf": None, "seeds": [1]}, "require `rlhf`"),
        ({"dpo": {"beta": 1}}, "Did you mean 'betas'"),
        ({"rlhf": {"steps": 5, "plateau_steps": 2}}, "at least 3 × plateau_steps"),
        ({"prompts": "$NO_SUCH_FOLDER/p.txt"}, "NO_SUCH_FOLDER"),
    ],
)
def test_invalid_config_reports_specific_error(study, generator_config, overrides, message):
    assert message in study(generator_config | overrides, 2)


def test_recommendation_depends_on_confidence_intervals():
    positive, negative, inconclusive = (
        Estimate(0.2, 0.1, 0.3),
        Estimate(-0.2, -0.3, -0.1),
        Estimate(0.2, -0.1, 0.5),
    )
    cases = [
        (positive, inconclusive),
        (negative, inconclusive),
        (negative, positive),
        (inconclusive, inconclusive),
    ]
    advice = [make_advice(dict(zip("ab", leads, strict=True)), "RLHF") for leads in cases]
    assert [choice for choice, _ in advice] == ["policy", "retrain", "depends", "unclear"]
    assert "no clear difference" in advice[-1][1]
