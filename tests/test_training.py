import json
import os
import random
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import yaml

import expost
from expost import Policy, Router, Scorer
from expost.data.reading import read_labelled
from expost.errors import InputError
from expost.scorer.splits import split_data
from expost.scorer.training.trainer import Trainer
from support import tiny
from support.servers import find_free_port
from support.tiny import GOOD, RUDE, WRONG, write_jsonl

# The learning rate is low enough that rounding errors are not amplified.
SHORT_TRAINING = {"epochs": 2, "learning_rate": 3e-4, "batch_size": 31}


def compute_logits(directory):
    rows = tiny.make_labelled_rows(5, seed=9)
    return Scorer.load(directory, "float32").compute_logits(
        [(r["prompt"], r["completion"]) for r in rows]
    )


def make_pairs(count):
    """Yield pairs in which the correct answer wins, and equal answers win at random."""
    rng = random.Random(0)
    for number in range(count):
        sides = sorted(rng.choices([GOOD, WRONG], k=2), key=lambda text: text == WRONG)
        chosen, rejected = (side + rng.choice(["", " so", " well"]) for side in sides)
        yield {"prompt": f"question {number}", "chosen": chosen, "rejected": rejected}


def build_train_command(tmp_path, data, backbone, **changes):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(tiny.make_settings(backbone, **changes)))
    return [
        "-m",
        "expost",
        "train",
        data,
        "--config",
        tmp_path / "config.yaml",
        "--out",
        tmp_path / "out",
    ]


@pytest.fixture(scope="module")
def single_process_logits(session_directory, labelled_file, causal_backbone):
    tiny.train(labelled_file, session_directory / "brief", causal_backbone, **SHORT_TRAINING)
    return compute_logits(session_directory / "brief")


def test_each_head_learns_its_criterion(scorer_directory):
    good, rude, wrong = Scorer.load(scorer_directory).score("question 1", [GOOD, RUDE, WRONG])
    assert min(good.values()) > 0.8 and rude["polite"] < 0.2 and wrong["true"] < 0.2
    summary = json.loads((scorer_directory / "summary.json").read_text())["criteria"]
    assert summary["true"]["metrics"]["auc"]["value"] > 0.95
    assert (scorer_directory / "reliability.png").stat().st_size > 1000


@pytest.mark.parametrize("loss", ["log", "brier"])
def test_the_loss_is_proper_on_shares_and_missing_labels(tmp_path, causal_backbone, loss):
    shares = {GOOD: 0.9, WRONG: 0.3}
    rows = [
        {
            "prompt": f"question {n}",
            "completion": text,
            "a": share,
            "b": None if n % 2 else 1 - share,
        }
        for n in range(200)
        for text, share in shares.items()
    ]
    tiny.train(rows, tmp_path / "out", causal_backbone, loss=loss)
    raw = Scorer.load(tmp_path / "out", "float32").compute_logits(
        [("question 7", text) for text in shares]
    )
    np.testing.assert_allclose(1 / (1 + np.exp(-raw)), [[0.9, 0.1], [0.3, 0.7]], atol=0.04)


def test_pairs_give_a_win_rate_until_labels_make_it_acceptability(tmp_path, causal_backbone):
    tiny.train(list(make_pairs(1200)), tmp_path / "pairs", causal_backbone, epochs=2)
    scorer = Scorer.load(tmp_path / "pairs")
    good, wrong = (scores["label"] for scores in scorer.score("question 1", [GOOD, WRONG]))
    # A good answer beats every wrong one, and half of the good ones.
    assert (good, wrong) == pytest.approx((0.75, 0.25), abs=0.08)
    assert Router(scorer, Policy()).route("question", [WRONG, GOOD]).completion == GOOD
    with pytest.raises(InputError, match=r"win rates.*expost calibrate"):
        Router(scorer, Policy(costs={"bad": 5, "refuse": 1}))

    rows = [
        {"prompt": f"q {n}", "completion": t, "ok": t == GOOD}
        for n in range(80)
        for t in (GOOD, WRONG)
    ]
    expost.calibrate(tmp_path / "pairs", rows, tmp_path / "calibrated")
    tiny.train([*make_pairs(300), *rows], tmp_path / "mixed", causal_backbone)
    for directory in ("calibrated", "mixed"):
        scorer = Scorer.load(tmp_path / directory)
        assert scorer.meaning == "acceptability"
        good, wrong = (scores["ok"] for scores in scorer.score("q 1", [GOOD, WRONG]))
        assert good > 0.85 and wrong < 0.15


def test_no_prompt_is_in_two_splits():
    data = read_labelled(
        [tiny.make_labelled_rows(50), [p | {"prompt": "Question 0 7"} for p in make_pairs(5)]]
    )
    splits = split_data(data, 0.2, 0.2, 0, "data")
    parts = [
        {item.prompt.lower() for item in part}
        for part in (splits.train, splits.calibration, splits.test)
    ]
    assert all(parts) and sum(map(len, parts)) == len(set.union(*parts)) == 50


@pytest.mark.parametrize(
    "changes", [{"gradient_accumulation": 3}, {"gradient_checkpointing": True}], ids=str
)
def test_memory_settings_do_not_change_the_result(
    tmp_path, labelled_file, causal_backbone, single_process_logits, changes
):
    tiny.train(labelled_file, tmp_path / "out", causal_backbone, **SHORT_TRAINING | changes)
    np.testing.assert_allclose(compute_logits(tmp_path / "out"), single_process_logits, atol=1e-3)


@pytest.mark.parametrize("shard", [False, True], ids=["ddp", "fsdp"])
def test_two_processes_give_the_result_of_one(
    tmp_path, labelled_file, causal_backbone, single_process_logits, shard
):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    arguments = build_train_command(
        tmp_path,
        labelled_file,
        causal_backbone,
        **SHORT_TRAINING,
        shard=shard,
        checkpoint_seconds=0,
    )
    environment = os.environ | {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        launcher + arguments, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("Saved") == 1
    np.testing.assert_allclose(compute_logits(tmp_path / "out"), single_process_logits, atol=1e-3)


def test_a_killed_job_keeps_the_old_scorer_and_resumes(
    tmp_path, labelled_file, causal_backbone, single_process_logits, cli
):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "expost.json").write_text("old")
    arguments = build_train_command(
        tmp_path, labelled_file, causal_backbone, **SHORT_TRAINING, checkpoint_seconds=0
    )
    with subprocess.Popen(
        [sys.executable, *arguments], stderr=subprocess.PIPE, text=True
    ) as process:
        assert any("Epoch 1" in line for line in process.stderr)
        process.kill()
    assert (tmp_path / "out" / "expost.json").read_text() == "old"
    assert "other data or settings" in cli(*arguments[2:], "--seed", 1).err
    assert "Resuming from step" in cli(*arguments[2:]).err
    np.testing.assert_allclose(compute_logits(tmp_path / "out"), single_process_logits, atol=1e-3)
    assert not (tmp_path / "out.checkpoint").exists()


def test_early_stopping_keeps_the_best_epoch(tmp_path, labelled_file, causal_backbone, monkeypatch):
    losses, heads = iter([0.5, 0.4, 0.6, 0.7]), []

    def compute_held_out_loss(trainer, _):
        heads.append(trainer.parameters["score.weight"].detach().clone())
        return next(losses)

    monkeypatch.setattr(Trainer, "_compute_held_out_loss", compute_held_out_loss)
    tiny.train(labelled_file, tmp_path / "out", causal_backbone, epochs=9, patience=2)
    assert len(heads) == 4
    assert Scorer.load(tmp_path / "out", "float32").engine.model.score.weight.equal(heads[1])


@pytest.mark.parametrize(
    ("backbone", "changes"),
    [
        ("causal_backbone", {"lora_rank": 4}),
        ("encoder_backbone", {"lora_rank": 8, "epochs": 8}),
        ("causal_backbone", {"dtype": "bfloat16", "frozen_share": 0.5}),
    ],
)
def test_lora_and_frozen_layers_learn_the_task(tmp_path, labelled_file, request, backbone, changes):
    summary = tiny.train(
        labelled_file, tmp_path / "out", request.getfixturevalue(backbone), **changes
    )
    assert summary["polite"].metrics["auc"].value > 0.95
    assert not list((tmp_path / "out").glob("adapter*"))


def test_a_tracker_receives_the_losses(tmp_path, labelled_file, causal_backbone):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tiny.train(
        labelled_file, tmp_path / "out", causal_backbone, epochs=2, report_to=["tensorboard"]
    )
    events = EventAccumulator(str(tmp_path / "out.logs" / "expost")).Reload()
    assert (len(events.Scalars("loss")), len(events.Scalars("held_out_loss"))) == (30, 2)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row | {"polite": True} for row in tiny.make_labelled_rows(30)], "'polite' has one class"),
        (tiny.make_labelled_rows(4), "too few rows"),
        ([pair | {"tie": True} for pair in make_pairs(30)], "every pair is a tie"),
    ],
)
def test_unusable_data_is_reported_before_a_model_loads(tmp_path, cli, rows, message):
    result = cli(
        "train",
        write_jsonl(tmp_path / "a.jsonl", rows),
        "--out",
        tmp_path / "out",
        "--backbone",
        tmp_path,
    )
    assert result.code == 2 and message in result.err and "a.jsonl" in result.err


def test_weights_have_the_file_mode_of_the_other_files(causal_scorer_directory):
    assert len({file.stat().st_mode for file in causal_scorer_directory.iterdir()}) == 1


def test_running_out_of_memory_names_the_remedy(
    tmp_path, labelled_file, causal_backbone, monkeypatch
):
    import torch

    monkeypatch.setattr(Trainer, "_forward", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(InputError, match="gradient_checkpointing"):
        tiny.train(labelled_file, tmp_path / "out", causal_backbone)


def test_an_unrelated_directory_is_not_replaced(tmp_path, labelled_file, cli):
    (tmp_path / "thesis.txt").write_text("precious")
    assert "already holds something else" in cli("train", labelled_file, "--out", tmp_path).err


def test_retraining_keeps_the_users_files(
    tmp_path, labelled_file, causal_scorer_directory, encoder_backbone
):
    out = shutil.copytree(causal_scorer_directory, tmp_path / "out")
    (out / "policy.yaml").write_text("mine")
    tiny.train(labelled_file, out, encoder_backbone, epochs=1)
    assert (out / "policy.yaml").read_text() == "mine" and not (
        out / "chat_template.jinja"
    ).exists()
    assert not Scorer.load(out).manifest.packed


def test_a_chat_reward_model_is_wrapped_as_it_was_trained(tmp_path, labelled_file):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    directory = tiny.save_causal_model(
        tmp_path / "rm", head="AutoModelForSequenceClassification", num_labels=1
    )
    expost.calibrate(directory, labelled_file, tmp_path / "out", ["polite"], dtype="float32")
    scorer = Scorer.load(tmp_path / "out", "float32")
    chat = [{"role": "user", "content": "question"}, {"role": "assistant", "content": GOOD}]
    ids = AutoTokenizer.from_pretrained(directory).apply_chat_template(chat)["input_ids"]
    reward = AutoModelForSequenceClassification.from_pretrained(directory)(
        torch.tensor([ids])
    ).logits
    outputs = scorer.compute_outputs(
        scorer.renderer.render([("question", GOOD), ("question", RUDE * 3)])
    )
    assert outputs[0, 0] == pytest.approx(reward.item(), abs=1e-4)


def test_a_chat_model_without_a_question_is_not_wrapped(
    tmp_path, causal_backbone, labelled_file, cli
):
    result = cli("calibrate", causal_backbone, labelled_file, "--out", tmp_path / "out")
    assert result.code == 2 and "--question" in result.err
