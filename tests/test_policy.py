import json
from pathlib import Path

import pytest

from expost import Policy, TrainConfig
from expost.errors import InputError
from expost.router.policy.rules import find_first_violation

CONFIGS = Path(__file__).parent.parent / "configs"
SCHEMA = {"type": "object", "required": ["a"], "properties": {"a": {"pattern": "^(x+x+)+y$"}}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_sample: 3", "Did you mean 'max_samples'"),
        ("costs: {bad: 1, refuse: -1}", "costs.refuse: .* greater than or equal to 0"),
        ("costs: {bad: .nan}", "costs.bad"),
        ("costs: {bad: 5, refuse: no}", "refuse can't be true or false"),
        ("costs: {bad: 5, escalate: 1}", "Price `refuse`"),
        ("costs: {bad: 5}\nfloors: {a: 0.5}", "Price `refuse`"),
        ("costs: {bad: 5}\nmax_risk: 0.1", "Price `refuse`"),
        ("weights: {a: 0}", "a weight above 0"),
        ("floors: {a: 70}", "floors.a"),
        ("floors: {a: 0.9}\nfloors: {b: 0.1}", "line 2: 'floors' is set twice"),
        ("rules: [{forbid: '('}]", "not a regular expression"),
        ("rules: [{forbid: '((a{9999}){9999}){9999}'}]", "too many counted repeats"),
        ("rules: [{min_length: 1, max_length: 5}]", "exactly one of"),
        ("rules: [{python: 'nowhere.py:f'}]", "can't load"),
        ("costs:\n  bad: 5\n  refuse:\n", "line 3: 'refuse' has no value"),
        ("version: 2", "file format"),
        ("costs: {bad: 5", "not valid YAML: line 1"),
        ("costs:\n\tbad: 5", "line 2 has a tab"),
        ("wave:\xa02\nmax_samples: 4", "line 1 has a no-break space"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("rules: &loop [*loop, *loop]", "levels of nesting"),
        ("", "is empty"),
    ],
)
def test_a_bad_policy_names_the_file_and_key(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(InputError, match=message) as error:
        Policy.load(tmp_path / "p.yaml")
    assert "p.yaml" in str(error.value)


def test_a_criterion_that_the_scorer_lacks_is_an_error(tmp_path, cli, causal_scorer_directory):
    (tmp_path / "p.yaml").write_text("weights: {Polit: 1}")
    result = cli("policy", tmp_path / "p.yaml", "--scorer", causal_scorer_directory)
    assert result.code == 2 and "Did you mean 'polite'" in result.err


def test_the_thresholds_are_explained(cli):
    out = cli("policy", CONFIGS / "policy.yaml").out
    assert "at least 0.9." in out and "from 0.4 to below 0.9" in out and "below 0.4" in out


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("scorer-*.yaml")), ids=lambda path: path.name)
def test_shipped_training_configs_load(path):
    assert TrainConfig.load(path).backbone


@pytest.mark.parametrize(
    ("rule", "passing", "failing"),
    [
        ({"min_length": 1}, "a", " \n"),
        ({"max_length": 3}, "abc", "abcd"),
        ({"require": r"\d"}, "a1", "a"),
        (
            {"forbid": "(?i)secret"},
            "fine",
            [{"role": "assistant", "tool_calls": [{"x": "SECRET"}]}],
        ),
        ({"forbid": "^(a|a)*$"}, "b", "a" * 60 + "!"),
        ({"json_schema": SCHEMA}, '{"a": 1}', '{"b": 1}'),
        ({"json_schema": SCHEMA}, '{"a": "xxy"}', json.dumps({"a": "x" * 5000})),
        ({"json_schema": {}}, "1", "NaN"),
        ({"max_repetition": 0.3}, "one two three four five", "on and on and on and on and on"),
        ({"max_repetition": 0.3}, "今天天气很好", "你好" * 9),
    ],
)
def test_rules(rule, passing, failing):
    rules = Policy(rules=[{"max_length": 10_000}, rule | {"name": "mine"}]).rules
    assert find_first_violation(rules, "p", passing, "stop") is None
    assert find_first_violation(rules, "p", failing, "stop").startswith("rule 2 (mine)")


def test_unfinished_output():
    rules = Policy(rules=[{"finished": True}]).rules
    assert [find_first_violation(rules, "p", "c", why) for why in ("stop", "length")] == [
        None,
        "rule 1 (finished)",
    ]


def test_a_python_rule_is_found_beside_its_policy_and_fails_closed(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def positive(prompt, completion): return int(completion) > 0"
    )
    (tmp_path / "p.yaml").write_text("rules: [{python: 'mine.py:positive'}]")
    Policy.load(tmp_path / "p.yaml").save(tmp_path / "elsewhere" / "p.yaml")
    policy = Policy.load(tmp_path / "elsewhere" / "p.yaml")
    assert [find_first_violation(policy.rules, "p", text, None) for text in ("1", "0", "x")] == [
        None,
        "rule 1 (python positive)",
        "rule 1 (python positive), which raised ValueError",
    ]
    (tmp_path / "mine.py").write_text("def positive(prompt, completion): return True")
    assert Policy.load(tmp_path / "p.yaml").decision_digest != policy.decision_digest
