"""Policy reloads: faults, unfinished writes and Python rules."""

import asyncio
import time

import pytest

from expost import Policy, Router
from expost.errors import InputError
from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.rules import find_first_violation
from expost.serving import deployment, policy_store, supervision
from expost.serving.scorer_store import ScorerStore
from expost.serving.truncation import find_dropped_code, find_dropped_setting
from expost.utils.files import write_text
from support.fakes import NumberScorer

STRICT = """\
max_samples: 4
max_risk: 0.05
floors:
  label: 0.75
rules:
  - forbid: first
  - forbid: secret
costs:
  refuse: 2
  escalate: 1
  bad: 10
"""
RULE = "WORDS = ['a']\ndef check(p, c):\n    return c not in WORDS\nWORDS.append('b')\n"


def compile_or_fail(policy, scorer):
    if policy.max_samples == 13:
        raise RuntimeError("unexpected fault")
    return CompiledPolicy(policy, ["label"])


@pytest.fixture
def start_policy(monkeypatch):
    """Returns a `LivePolicy`, and a function that runs its reloading until a condition holds."""
    monkeypatch.setattr(policy_store, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(deployment, "compile_policy", compile_or_fail)
    started = []

    async def poll_until(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            await asyncio.sleep(0.01)

    with asyncio.Runner() as runner:

        def start(path):
            scorers = ScorerStore(
                path.parent, lambda _: NumberScorer(), lambda scorer: Router(scorer, None)
            )
            live_policy = policy_store.LivePolicy("main", path, scorers)
            started.append(
                (live_policy, runner.get_loop().create_task(live_policy.run_reload_loop()))
            )
            return live_policy, lambda condition: runner.run(poll_until(condition))

        yield start
    for live_policy, _ in started:
        live_policy.close()


@pytest.mark.parametrize("last_key", ["costs", "rules", "floors", "max_risk"])
def test_every_prefix_that_changes_the_policy_is_detected(tmp_path, last_key):
    sections = STRICT.replace("\n  ", "\0").splitlines(keepends=True)
    sections.sort(key=lambda section: section.startswith(last_key))
    text = "".join(sections).replace("\0", "\n  ")
    path = tmp_path / "policy.yaml"
    path.write_text(text)
    current = Policy.load(path)
    for length in range(len(text) + 1):
        path.write_text(text[:length])
        try:
            edited = Policy.load(path)
        except InputError:
            continue
        dropped = find_dropped_setting(current, edited, path.read_bytes())
        assert (dropped is None) == (edited.decision_digest == current.decision_digest), length


def test_every_prefix_of_a_rule_file_is_detected():
    for length in range(len(RULE)):
        try:
            compile(RULE[:length], "rule.py", "exec")
        except SyntaxError:
            continue
        assert find_dropped_code(RULE.encode(), RULE[:length].encode())


@pytest.mark.parametrize("evidence", ["marker", "rename", "symlink"])
def test_a_drop_needs_evidence_that_the_file_is_complete(tmp_path, start_policy, evidence):
    path, loose = tmp_path / "policy.yaml", "max_samples: 4\n"
    path.write_text(STRICT)
    live_policy, run_until = start_policy(path)
    path.unlink()  # A new inode is no evidence.
    path.write_text(loose)
    run_until(lambda: live_policy.error)
    assert (
        "half written" in live_policy.error
        and "`...`" in live_policy.error
        and live_policy.compiled_policy.policy.costs
    )
    if evidence == "marker":
        path.write_text(loose + "...\n")
    elif evidence == "rename":
        write_text(path, loose)
    else:
        (tmp_path / "next").mkdir()
        (tmp_path / "next" / "policy.yaml").write_text(loose)
        (tmp_path / "link").symlink_to("next/policy.yaml")
        (tmp_path / "link").replace(path)
    run_until(lambda: live_policy.compiled_policy.policy.costs is None)
    path.write_text(STRICT)
    run_until(lambda: live_policy.compiled_policy.policy.costs)
    path.write_text(STRICT.removesuffix("0\n"))
    run_until(lambda: live_policy.error)
    assert live_policy.compiled_policy.policy.costs.bad == 10
    path.write_text(STRICT.replace("bad: 10", "bad: 5"))
    run_until(lambda: live_policy.compiled_policy.policy.costs.bad == 5 and not live_policy.error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rules: [{name: 2027-02-30, min_length: 1}]", "line 1: '2027-02-30' is not a valid"),
        ("rules: [{json_schema: {properties: {no: {}, a: {}}}}]", "not a string"),
        ("rules: [{python: 'exits.py:check'}]", "SystemExit"),
        ("max_samples: 13", "unexpected fault"),
    ],
)
def test_any_fault_is_reported_and_reloading_continues(tmp_path, start_policy, cli, text, message):
    path = tmp_path / "policy.yaml"
    (tmp_path / "exits.py").write_text("raise SystemExit(0)")
    path.write_text("max_samples: 1")
    live_policy, run_until = start_policy(path)
    path.write_text(text)
    run_until(lambda: live_policy.error)
    assert message in live_policy.error and live_policy.compiled_policy.policy.max_samples == 1
    if text.startswith("rules"):
        result = cli("policy", path)
        assert result.code == 2 and message in result.err
    path.write_text("max_samples: 2")
    run_until(lambda: live_policy.compiled_policy.policy.max_samples == 2 and not live_policy.error)


@pytest.mark.parametrize("location", ["edited_rule.py", "edited_rule"])
def test_an_edited_python_rule_is_reloaded(tmp_path, start_policy, monkeypatch, location):
    monkeypatch.syspath_prepend(tmp_path)
    rule_path, path = tmp_path / "edited_rule.py", tmp_path / "policy.yaml"
    rule_path.write_text(RULE)
    path.write_text(f"rules: [{{python: '{location}:check'}}]")
    live_policy, run_until = start_policy(path)
    version = live_policy.compiled_policy.version
    rule_path.write_text(RULE.removesuffix("WORDS.append('b')\n"))
    run_until(lambda: live_policy.error)
    assert find_first_violation(live_policy.compiled_policy.policy.rules, "p", "b", None)
    rule_path.write_text(RULE.replace("'a'", "'z'"))
    run_until(lambda: live_policy.compiled_policy.version != version)
    assert find_first_violation(live_policy.compiled_policy.policy.rules, "p", "z", None)


def test_a_rule_that_exits_when_called_has_failed(tmp_path):
    (tmp_path / "rule.py").write_text("def check(prompt, completion): raise SystemExit")
    rules = Policy(rules=[{"python": f"{tmp_path}/rule.py:check"}]).rules
    assert find_first_violation(rules, "p", "c", None).endswith("raised SystemExit")


def test_a_certificate_mismatch_is_logged_on_every_load(tmp_path, start_policy, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        policy_store.log, "warning", lambda *arguments: warnings.append(arguments[-1])
    )
    path = tmp_path / "policy.yaml"
    path.write_text("max_samples: 1")
    monkeypatch.setattr(
        Router,
        "find_certificate_mismatch",
        lambda _, compiled: f"limit {compiled.policy.max_samples}",
    )
    live_policy, run_until = start_policy(path)
    path.write_text("max_samples: 2")
    run_until(lambda: live_policy.deployment.certificate_mismatch == "limit 2")
    assert warnings == ["limit 1", "limit 2"]


def test_a_failed_background_task_is_restarted_and_reported(monkeypatch):
    monkeypatch.setattr(supervision, "RESTART_SECONDS", 0)
    monkeypatch.setattr(supervision, "RECOVERY_SECONDS", 1000)
    errors = [RuntimeError(), SystemExit(), asyncio.CancelledError()]

    async def run_test():
        supervisor, recovered = supervision.Supervisor(), asyncio.Event()

        async def run_task():
            if errors:
                raise errors.pop()
            recovered.set()
            await asyncio.Future()

        supervisor.start("test", run_task)
        assert supervisor.is_healthy
        await asyncio.wait_for(recovered.wait(), 20)
        assert not supervisor.is_healthy
        await supervisor.stop()

    asyncio.run(run_test())
