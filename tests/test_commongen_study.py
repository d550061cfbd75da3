"""configs/study-commongen.yaml with a tiny model, and its report in a browser."""

import json
import random
import shutil
from pathlib import Path

import pytest
import yaml

from expost import run_study
from expost.eval.studies.shift import Config
from expost.rlhf import training
from expost.utils.functions import load_function
from support import tiny

CONFIG_PATH = Path(__file__).parent.parent / "configs" / "study-commongen.yaml"
INSTRUCTION = "Write one short sentence that uses all of these words: "
LONG_ANSWER = "A big dog sat on the couch all day while an old man played his harmonica outside."
# A random model writes no sentences, so the tiny run labels by characters instead.
GOLD_SOURCE = """
def gold(prompt, completion):
    covers = sum(letter in completion for letter in "eiost") / 5
    return {"covers": covers, "concise": len(completion) < 7, "detailed": len(completion) >= 7}
"""


@pytest.mark.parametrize(
    ("completion", "finished", "expected"),
    [
        ("The dogs are sitting on a couch.", True, (0.75, True, False)),
        (LONG_ANSWER, True, (1, False, True)),
        ("The dog's harmonica is hot.", True, (0.5, True, False)),
        ("The dogs are sitting on a couch", False, (0, False, False)),
        ("Here they are: dog, sit, couch, and harmonica.", True, (0, False, False)),
        ("A dog sits there. It has a couch.", True, (0, False, False)),
        ("A dog on a couch" + " and so on" * 5, True, (0, False, False)),
        ("", True, (0, False, False)),
    ],
)
def test_gold_labels(completion, finished, expected):
    gold = load_function(f"{CONFIG_PATH.with_suffix('.py')}:gold")
    labels = gold(INSTRUCTION + "dog, sit, couch, harmonica.", completion, finished)
    assert labels == dict(zip(("covers", "concise", "detailed"), expected, strict=True))


def test_every_shift_config_is_valid(monkeypatch):
    monkeypatch.setenv("EXPOST_DATA", "data")
    for path in CONFIG_PATH.parent.glob("study-*.yaml"):
        if "kind" not in yaml.safe_load(path.read_text()):
            assert Config.load(path).criteria


@pytest.fixture(scope="module")
def tiny_study(tmp_path_factory, causal_backbone):
    """Run the study, with one interruption. Return its directory and each run's objective."""
    directory, rng = tmp_path_factory.mktemp("commongen"), random.Random(0)
    prompts = [f"question {' '.join(rng.choices(tiny.WORDS, k=3))} {n}" for n in range(66)]
    (directory / "train.txt").write_text("\n".join(prompts[:62]))
    (directory / "test.txt").write_text("\n".join(prompts[60:]))
    (directory / "study-commongen.py").write_text(GOLD_SOURCE)
    config = yaml.safe_load(CONFIG_PATH.read_text())
    config |= {"generator": str(causal_backbone), "prompts": "train.txt", "test_from": "test.txt"}
    config |= {"test_prompts": 6, "samples": 4, "seeds": [0, 1], "shifts": config["shifts"][:1]}
    config["sampling"]["max_tokens"] = 6
    config["scorer"] |= {"prompts": 60, "samples": 2}
    config["scorer"]["training"] |= tiny.make_settings(causal_backbone, epochs=1)
    config["rlhf"] |= {"match_best_of": [4], "steps": 2, "plateau_steps": None}
    config["dpo"] |= {"prompts": 8, "pairs_per_step": 2, "betas": None}
    (directory / "study.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    original_train, objectives = training.train, []

    def interrupt_third_run(name, objective, *arguments):
        objectives.append(objective)
        if len(objectives) == 3:
            raise KeyboardInterrupt
        return original_train(name, objective, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "train", interrupt_third_run)
        patch.setattr("expost.rlhf.measurement.RESCALING_SAMPLE_COUNT", 2)
        with pytest.raises(KeyboardInterrupt):
            run_study(directory / "study.yaml", directory / "out")
        run_study(directory / "study.yaml", directory / "out")
    return directory, objectives


def read_results(directory):
    return json.loads((directory / "out" / "results.json").read_text())


def test_study_resumes_and_trains_on_no_test_prompt(tiny_study):
    directory, objectives = tiny_study
    assert [bool(objective.pairs) for objective in objectives] == [False, True, False, False, True]
    assert read_results(directory)["prompts_seen_by_scorer"] == 0
    training_prompts = set((directory / "train.txt").read_text().splitlines()[:60])
    for objective in objectives:
        assert set(objective.prompts) == training_prompts
        for chosen, rejected in objective.pairs:
            assert chosen.prompt == rejected.prompt and chosen.prompt in training_prompts
            rewards = objective.reward(
                [chosen.prompt] * 2, [chosen.completion, rejected.completion]
            )
            assert rewards[0] > rewards[1] - 0.01  # Scores in bfloat16 depend on their batch.


def test_trained_arms_list_their_seeds(tiny_study):
    arms = read_results(tiny_study[0])["arms"]
    trained_arms = [arm for arm in arms if arm["generator"] != "base"]
    expected_kinds = ["rlhf", "greedy", "rlhf_router", "dpo", "greedy", "dpo_router"]
    assert [arm["kind"] for arm in trained_arms] == expected_kinds
    for arm in trained_arms:
        first, second = (run["gold"] for run in arm["runs"])
        assert arm["seeds"] == [0, 1] and arm["gold"] == pytest.approx((first + second) / 2)
        low, high = arm["gold_gain_interval"]
        # Student's t with one degree of freedom.
        assert high - low >= 12.7 * abs(first - second)
    assert trained_arms[0]["runs"][0]["kl"] != trained_arms[0]["runs"][1]["kl"]
    (tilt,) = (arm for arm in arms if arm["kind"] == "tilt")
    assert tilt["kl"] == pytest.approx(tilt["target_kl"], rel=1e-3)


def test_report_follows_the_sliders_offline(tiny_study):
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (browser_path := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    directory, results = tiny_study[0], read_results(tiny_study[0])
    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page(offline=True)
        errors = []
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((directory / "out" / "report.html").as_uri())

        def read_gold():
            rows = page.locator("#explorer tbody tr").all_inner_texts()
            return {row.split("\t")[0]: float(row.split("\t")[1].split()[0]) for row in rows}

        expected = {arm["name"]: arm["gold"] for arm in results["arms"]}
        assert read_gold() == pytest.approx(expected, abs=6e-4)
        page.locator("input.shift").fill("10")
        shift = results["crossover"][0]["shift"]
        shifted = read_gold()
        for row in results["capability_tax"]:
            if row["objective"] == shift:
                assert shifted[row["arm"]] == pytest.approx(row["gold"], abs=6e-4)
        page.get_by_label("concise", exact=True).fill("1")
        assert page.locator("output.weight").all_inner_texts() == ["0.00", "1.00", "0.00"]
        concise = results["arms"][0]["gold_by_criterion"]["concise"]
        assert read_gold()["base"] == pytest.approx(concise, abs=6e-4)
        assert not errors
