"""Kills each command after it writes its new output, but before the atomic rename."""

import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from support import tiny

KILL_BEFORE_RENAME_SCRIPT = """
import os, signal, sys
from expost.cli import main

def kill_on_rename(event, arguments):
    if event == "os.rename" and sys.argv[1] in map(str, arguments):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_on_rename)
main(sys.argv[2:])
"""


@pytest.fixture
def command_inputs(tmp_path, monkeypatch, causal_scorer_directory, causal_backbone):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(causal_scorer_directory, "scorer")
    shutil.copytree(causal_backbone, "generator")
    tiny.write_jsonl(tmp_path / "pool.jsonl", tiny.make_labelled_rows(20, seed=3))
    (tmp_path / "policy.yaml").write_text("costs: {bad: 6, refuse: 2, sample: 0.02}")
    study = {"scorer": "scorer", "gold": {"pool": "pool.jsonl"}, "weights": {"true": 1}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ".expost-study").touch()


@pytest.mark.parametrize(
    ("command", "output_path", "renamed_path", "checked_file"),
    [
        ("calibrate scorer pool.jsonl", "out", "out", "out/expost.json"),
        ("tune pool.jsonl --scorer scorer --policy policy.yaml", *["new.yaml"] * 3),
        ("audit pool.jsonl", *["audit.html"] * 3),
        ("study study.yaml", "out", *["out/results.json"] * 2),
        (
            "rlhf pool.jsonl --generator generator --scorer scorer --steps 2 --max-tokens 4",
            *("out", "out", "out/expost_rlhf.json"),
        ),
    ],
    ids=lambda value: value.split()[0],
)
def test_killed_command_preserves_old_output_and_can_be_rerun(
    command_inputs, tmp_path, cli, command, output_path, renamed_path, checked_file
):
    old_content = '{"format_version": 1, "key": "old"}'
    (tmp_path / checked_file).write_text(old_content)
    arguments = [*command.split(), "--out", str(tmp_path / output_path)]
    script = [sys.executable, "-c", KILL_BEFORE_RENAME_SCRIPT, tmp_path / renamed_path]
    killed = subprocess.run([*script, *arguments], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (tmp_path / checked_file).read_text() == old_content
    rerun = cli(*arguments)
    assert rerun.code == 0 and (tmp_path / checked_file).read_text() != old_content
    assert "Stage" not in rerun.err
