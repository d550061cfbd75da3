"""Digests and names that stored files depend on. Changing a literal here invalidates such files."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
from safetensors import safe_open

from expost import Policy, Router, Sampling, Scorer, TrainConfig
from expost.data.records import Pair, Row
from expost.decision_log.records import make_record
from expost.decision_log.schema import decisions
from expost.eval.studies import inputs, separation
from expost.eval.studies.stages import Stages
from expost.reporting.results import compute_digest
from expost.rlhf.config import RlhfConfig
from expost.rlhf.job import RlhfJob
from expost.rlhf.rewards import SpuriousReward
from expost.router.policy.compiled import Action
from expost.router.selection.state import Stop
from expost.scorer.training.train import read_splits
from support import tiny

STORED_SCORER = Path(__file__).with_name("stored") / "scorer"
ROW = Row("question", "answer", {"true": 1.0, "polite": 0.5}, 3, "stop", "model")
PAIR = Pair("question", "good", "bad", True, "true", False)
POLICY_KEYS = {
    "version": 1,
    "weights": {"true": 2, "polite": 1},
    "costs": {"bad": 5, "refuse": 2, "escalate": 1, "sample": 0.01},
    "floors": {"polite": 0.3},
    "rules": [
        {"name": "not empty", "min_length": 1},
        {"max_length": 100},
        {"require": "right"},
        {"forbid": "idiot"},
        {"json_schema": {"type": "object"}},
        {"max_repetition": 0.5},
        {"finished": True},
    ],
    "max_samples": 8,
    "wave": 2,
    "deadline": 30,
    "max_tokens": 1000,
    "messages": {"refuse": "No.", "escalate": "Wait."},
    "tuning": {
        "scorer": "scorer",
        "objective": "objective",
        "prior": {"shares": [1.0], "histograms": [[0.04] * 25]},
        "correction": {"own": 1.1, "peers": 0.2, "count": -0.1, "intercept": 0.3},
    },
    "certificate": {
        "show_from": 0.9,
        "scorer": "scorer",
        "generator": "generator",
        "policy": "policy",
        "prompts": 100,
        "shown": 80,
        "bad": 1,
    },
}


class StopRunError(Exception):
    """Ends a run once the value under test has been computed."""


class PathOnlyStages(Stages):
    def get_path(self, name, inputs):
        raise StopRunError(super().get_path(name, inputs).name)


def get_stage_name(run_stage):
    with pytest.raises(StopRunError) as stopped:
        run_stage(PathOnlyStages(Path("unused")))
    return str(stopped.value)


# Some keys exclude each other, so it takes two policies to set them all.
@pytest.mark.parametrize(
    ("exclusive_keys", "expected"),
    [
        (
            {"good_enough": 0.95, "max_risk": 0.05},
            ("b5d1672b2b2e6fd3", "f7b459d986cb9462", "4fb404da49632a02"),
        ),
        (
            {"selection": "soft_best_of_n", "softness": 0.1, "cancel_below": 0.2},
            ("b5d1672b2b2e6fd3", "0f4674b5c86a3404", "d1b0fca25f025267"),
        ),
    ],
)
def test_policy_digests(tmp_path, exclusive_keys, expected):
    rule_file = tmp_path / "rules.py"
    rule_file.write_bytes(b"def check(prompt, completion):\n    return True\n")
    rules = [*POLICY_KEYS["rules"], {"python": f"{rule_file}:check"}]
    policy = Policy(**POLICY_KEYS | exclusive_keys | {"rules": rules})
    assert (policy.rules_digest, policy.objective_digest, policy.decision_digest) == expected


def test_stop_and_action_names():
    assert {action.name for action in Action} >= {"SHOW", "ESCALATE", "REFUSE"}
    assert {stop.name for stop in Stop} >= {
        *("NOT_YET", "MAX_SAMPLES", "GOOD_ENOUGH", "NOT_WORTH_IT", "MAX_TOKENS"),
        *("NO_MORE", "GREEDY", "DEADLINE", "FAULT"),
    }


def test_decision_log_keys():
    router = Router(Scorer.load(STORED_SCORER, "float32"), Policy())
    decision = router.route("question", [tiny.WRONG])
    record = make_record(decision, router.compiled_policy, True, observed=False)
    assert (record["action"], record["search"]["stop"]) == ("show", "no_more")
    assert decisions.name == "expost_decisions"
    assert set(record) <= set(decisions.columns.keys())
    assert set(decisions.columns.keys()) >= {
        *("id", "created", "caller", "policy", "policy_version", "scorer_version", "action"),
        *("observed", "probability", "reason", "search", "prompt", "completions", "review"),
        "labels",
    }
    assert set(record["search"]) >= {
        *("criteria", "in_use", "rules", "cancel_below", "wave", "stop", "choice", "scores"),
        *("tokens", "finish_reasons", "broken_rules"),
    }


def test_row_and_pair_representations():
    assert repr(ROW) == (
        "Row(prompt='question', completion='answer', labels={'true': 1.0, 'polite': 0.5}, "
        "tokens=3, finish_reason='stop', generator='model')"
    )
    assert repr(PAIR) == (
        "Pair(prompt='question', chosen='good', rejected='bad', tie=True, criterion='true', "
        "chosen_first=False)"
    )
    assert compute_digest([ROW, PAIR]) == "984dfdc39d5d"


def test_training_checkpoint_names(tmp_path, monkeypatch):
    # The job digest covers the backbone's path, so that path is relative.
    monkeypatch.chdir(tmp_path)
    tiny.save_causal_model("model", num_hidden_layers=1)
    monkeypatch.setattr("expost.scorer.training.job.merge_adapters", Mock(side_effect=StopRunError))
    with pytest.raises(StopRunError):
        tiny.train(tiny.make_labelled_rows(12), "out", "model", epochs=2, checkpoint_seconds=0)
    with safe_open("out.checkpoint/state.safetensors", "pt") as checkpoint:
        metadata, tensor_keys = checkpoint.metadata(), set(checkpoint.keys())
    assert set(metadata) == {"job", "progress"}
    assert metadata["job"] == "46976c2aae3de4557d854974b0ff14b73a2241d7cbd1088c7cc1832d922d3bba"
    assert set(json.loads(metadata["progress"])) == {"step", "best_loss", "best_epoch", "history"}
    prefixes = {"best", "weight", "step", "exp_avg", "exp_avg_sq"}
    assert {key.partition("/")[0] for key in tensor_keys} == prefixes
    for name in ("score.weight", "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"):
        assert {f"{prefix}/{name}" for prefix in prefixes} <= tensor_keys


def test_rlhf_job_digest(tmp_path):
    rows = [{"prompt": "question", "completion": tiny.GOOD, "label": True}]
    fine_tuning_file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    job = RlhfJob(
        generator="team/model",
        scorer=str(STORED_SCORER),
        prompts=["question"],
        spurious=SpuriousReward(),
        sampling=Sampling(temperature=0.8, max_tokens=32),
        config=RlhfConfig(steps=3, reward_clip=(0.1, 0.9), fine_tune_on=[str(fine_tuning_file)]),
        kl_price=0.05,
    )
    assert job.key == "06a3ce0c8554"


def test_pool_stage_digest():
    sampling = Sampling(temperature=0.8, seed=1)
    name = get_stage_name(
        lambda stages: inputs.get_or_sample_pool(
            stages, "team/model", None, ["question"], 4, sampling
        )
    )
    assert name == "pool-9994800213e6"


def test_scorer_stage_digest(tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_labelled_rows(12))
    recipe = inputs.ScorerRecipe(data=str(data), training=TrainConfig(epochs=1))
    name = get_stage_name(lambda stages: inputs.get_or_train_scorer(recipe, stages))
    assert name == "scorer-cc1b3223d8d0"


def test_separation_stage_digest():
    config = separation.Config(data="demo")
    splits = read_splits(tiny.make_labelled_rows(12), config.training, None)
    name = get_stage_name(
        lambda stages: separation._get_or_compute_logits(config, stages, splits, [], "weighted", 1)
    )
    assert name == "weighted-1-b5d092f5437a"
