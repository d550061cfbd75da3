"""The examples in the docs run, with a tiny model in place of each model and server."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from expost import Policy, TrainConfig
from expost.eval.studies import import_study
from expost.rlhf.config import RlhfConfig
from expost.scorer.training import job
from expost.serving import server
from expost.serving.auth import KeysFile
from support import tiny
from support.mock_judge import MockJudge

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = r"http://localhost:8000/v1|HuggingFaceTB/\S+"
JUDGE_URL = "http://localhost:8001/v1"
# These need a real server, model or escalation, and have tests of their own.
TESTED_ELSEWHERE = r"--scorer-url|study-smoke|toxic-bert| ID\b"


def find_code_blocks(language):
    pattern = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
    matches = []
    for page in PAGES:
        matches += pattern.findall(page.read_text())
    return [code for block_language, code in matches if block_language == language]


@pytest.fixture
def example_directory(tmp_path, monkeypatch, causal_backbone):
    monkeypatch.chdir(tmp_path)
    for default in ("CPU_BACKBONE", "GPU_BACKBONE"):
        monkeypatch.setattr(job, default, str(causal_backbone))
    rows = [
        f"{row['prompt']},{row['completion']},{row['true']}" for row in tiny.make_labelled_rows(30)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["prompt,completion,label", *rows]))
    reviews = ["context,ask,bot_said,label", *(f"so,{row}" for row in rows)]
    (tmp_path / "reviews.csv").write_text("\n".join(reviews))
    for name in ("policy", "old", "new", "other"):
        shutil.copy(ROOT / "configs" / "policy.yaml", f"{name}.yaml")
    pool = [row | {"label": row["true"]} for row in tiny.make_labelled_rows(12, seed=1)]
    for name in ("answers", "pool", "labelled"):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", pool)
    (tmp_path / "scorer-2").symlink_to("scorer")
    return tmp_path


@pytest.fixture
def judge_url(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    judge = MockJudge(lambda body: 0.8)
    yield judge.url
    judge.stop()


def test_python_examples(example_directory, judge_url, capsys):
    for example in sorted(find_code_blocks("python"), key=lambda code: "train(" not in code):
        exec(example.replace(JUDGE_URL, judge_url), {})
        assert capsys.readouterr().out


def test_commands(example_directory, judge_url, cli, causal_backbone, monkeypatch):
    monkeypatch.setattr(server, "run_service", lambda service: None)
    (example_directory / "configs").symlink_to(ROOT / "configs")
    (example_directory / "prompts.txt").write_text("question 1\nquestion 2")
    shutil.copy(ROOT / "tests" / "stored" / "expost.db", example_directory)
    pairs = [{"prompt": f"so {n}", "chosen": tiny.GOOD, "rejected": tiny.WRONG} for n in range(9)]
    tiny.write_jsonl(example_directory / "pairs.jsonl", pairs)
    lines = "".join(find_code_blocks("")).replace("\\\n", " ").splitlines()
    commands = [line for line in lines if line.startswith("expost ")]
    commands = [line for line in commands if not re.search(TESTED_ELSEWHERE, line)]
    assert len(commands) > 15
    for command in sorted(commands, key=lambda line: " train " not in line):
        command = command.replace(JUDGE_URL, judge_url)
        command = re.sub(MODELS, str(causal_backbone), command).partition(" > ")[0]
        result = cli(*shlex.split(command, comments=True)[1:])
        assert result.code == 0, (command, result.err)


def test_yaml_examples(example_directory):
    (example_directory / "checks.py").write_text("def is_allowed(prompt, completion): return True")
    for example in map(yaml.safe_load, find_code_blocks("yaml")):
        assert (KeysFile if "keys" in example else Policy).parse(example, "the docs")


@pytest.mark.parametrize(
    ("page", "settings"),
    [
        ("policy", Policy),
        ("scorer", TrainConfig),
        ("rlhf", RlhfConfig),
        ("studies", import_study("shift").Config),
        *((kind, import_study(kind).Config) for kind in ("separation", "distortion", "decoding")),
    ],
)
def test_every_key_is_documented(page, settings):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert [key for key in settings.model_fields if f"`{key}`" not in text] == []


def test_links_and_anchors_exist():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(
                    r"^#+ (.*)", target.read_text().lower().replace("'", ""), re.M
                )
                assert anchor in [heading.replace(" ", "-") for heading in headings], (
                    page.name,
                    anchor,
                )


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
    assert script["PATH"].read_text() == script["build_reference"](), "run scripts/api_reference.py"
