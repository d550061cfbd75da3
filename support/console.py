"""Decision records without a service, a signed-in console client, and a browser."""

import re
import shutil
import uuid
from contextlib import contextmanager

import httpx2
import yaml

from expost import Policy, Router
from expost.decision_log.records import make_record
from support.fakes import NumberScorer
from support.serving import KEYS, POLICY

REVIEW_KEY = KEYS["EXPOST_REVIEW_KEY"]


def build_record(
    scores, question="question", answer="answer", criteria=("label",), keep_text=False, **columns
):
    """Return the record of four candidates with `scores`, such as "0.6", under `POLICY`.

    `question` is text or messages. `columns` override the record's.
    """
    router = Router(NumberScorer(criteria), Policy.parse(yaml.safe_load(POLICY), "POLICY"))
    prompt = [{"role": "user", "content": question}] if isinstance(question, str) else question
    compiled, is_spot_check = router.compiled_policy, columns.get("spot_check", False)
    record = make_record(
        router.route(prompt, [scores] * 4),
        compiled,
        keep_text or is_spot_check,
        id=f"chatcmpl-{uuid.uuid4().hex}",
        caller="default",
        policy="main",
        policy_version=compiled.version,
        scorer_version=NumberScorer.fingerprint,
        observed=False,
    )
    if record["completions"]:
        record["completions"] = [answer] * len(record["completions"])
    return record | ({"review": "pending"} if is_spot_check else {}) | columns


class ConsoleClient(httpx2.Client):
    """A signed-in console session without a browser."""

    def __init__(self, url, name="Agent 1", key=REVIEW_KEY):
        super().__init__(base_url=url, follow_redirects=True, timeout=30)
        page = self.post("/console/sign-in", data={"name": name, "key": key})
        self.csrf_token = re.search(r'name="csrf_token" value="(\w+)"', page.text)[1]

    def submit(self, path, **fields):
        return self.post(f"/console/{path}", data={"csrf_token": self.csrf_token} | fields)


def find_chromium():
    """Return the path of Chromium, or None if it is not installed."""
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def launch_browser():
    """Yield a headless Chromium."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium())


def sign_in(page, url, name="Agent 1"):
    """Open the console at the service's `url` in a browser `page`, and sign in."""
    page.goto(f"{url}/console")
    page.get_by_label("Your name").fill(name)
    page.get_by_label("Reviewer key").fill(REVIEW_KEY)
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url(f"{url}/console")
