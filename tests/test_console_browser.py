"""The console in Chromium."""

import pytest
from playwright.sync_api import expect

from expost import Policy
from expost.decision_log import schema
from expost.decision_log.store import DecisionLog
from support.console import build_record, find_chromium, launch_browser, sign_in
from support.mock_upstream import MockUpstream
from support.serving import serve

pytestmark = pytest.mark.skipif(not find_chromium(), reason="Chromium is not installed")
expect.set_options(timeout=30_000)

MARKUP = "</textarea>\"'><b id=injected>bold</b> {{ 1 + 1 }} &amp;"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("browser"), MockUpstream().url) as service:
        yield service


@pytest.fixture(scope="module")
def signed_in_page(service):
    with launch_browser() as browser:
        sign_in(page := browser.new_page(), service.url)
        yield page


@pytest.fixture
def page(signed_in_page, service):
    """Fails the test on a script error, a CSP violation, or a request to another origin."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: message.type == "error" and problems.append(message.text),
        "request": lambda request: request.url.startswith(service.url) or problems.append(request),
    }
    for event, listener in listeners.items():
        signed_in_page.on(event, listener)
    yield signed_in_page
    for event, listener in listeners.items():
        signed_in_page.remove_listener(event, listener)
    assert problems == []


@pytest.fixture
def store(service):
    store = DecisionLog(str(service.directory / "log.db"))
    with store.transaction() as connection:
        connection.execute(schema.decisions.delete())
    return store


def press_and_load(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def test_reviewing_with_the_keyboard_alone(page, service, store):
    first = service.ask("0.6 first", user="customer-1", metadata={"ticket": "T-7"}).id
    store.append([record := build_record("0.8 0.8", criteria=("correct", "polite"))])
    page.goto(f"{service.url}/console")
    press_and_load(page, "s")
    expect(page.get_by_role("region", name="Ticket")).to_contain_text("T-7")
    press_and_load(page, "a")
    assert service.http.get(f"/v1/decisions/{first}").json()["completion"] == "0.6 first"
    press_and_load(page, "u")
    assert store.get_record(first)["review"] == "pending"

    page.keyboard.press("c")
    page.keyboard.press("Control+a")
    page.keyboard.type("a\nrs")
    press_and_load(page, "Control+Enter")
    outcome = service.http.get(f"/v1/decisions/{first}").json()
    assert (outcome["completion"], outcome["reviewer"]) == ("a\nrs", "Agent 1")

    # With the focus on a checkbox, neither `a` nor Enter may approve.
    for key in ("r", "a", "Tab", "Space"):
        page.keyboard.press(key)
    press_and_load(page, "Enter")
    assert store.get_record(record["id"])["labels"] == {"correct": 1, "polite": 0}
    expect(page.get_by_role("heading", name="All caught up")).to_be_visible()
    page.keyboard.press("?")
    expect(page.get_by_role("dialog")).to_be_visible()


def test_text_stays_text_and_every_page_fits_a_phone(page, service, store):
    text = f"{MARKUP} {'w' * 300}"
    call = {"type": "function", "function": {"name": "search", "arguments": MARKUP}}
    messages = [{"role": role, "content": text} for role in ("system", "user", "tool") * 3]
    answer = [{"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]}]
    record = build_record("0.6", messages, answer, user=text, metadata={text: text}, latency=1)
    store.append([record])
    page.set_viewport_size({"width": 320, "height": 640})

    def check_page():
        assert page.locator("#injected").count() == 0
        assert page.evaluate("() => document.documentElement.scrollWidth") == 320, page.url

    for path in ("", "/overview", "/what-if?bad=5", f"/reviews/{record['id']}"):
        page.goto(f"{service.url}/console{path}")
        check_page()
    page.get_by_role("button", name="Correct").click()
    expect(page.get_by_label("Corrected answer")).to_have_value(text)
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Reject").click()
    page.get_by_label("Message to the customer").fill(text)
    page.get_by_label("Note for your team").fill(text)
    page.get_by_role("button", name="Reject the answer").click()
    page.get_by_role("link", name="the last answer").click()
    expect(page.get_by_role("region", name="Notes and history")).to_contain_text(text)
    check_page()
    assert store.get_record(record["id"])["message"] == text


def test_what_if_offers_a_policy_file(page, service, store):
    store.append([build_record("0.85")])
    page.goto(f"{service.url}/console/what-if")
    page.get_by_label("Sending a bad answer").fill("4")
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("row", name="Answered 0% 0 100% 1 (+1)")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the policy file").click()
    assert download.value.suggested_filename == "policy.yaml"
    assert Policy.load(download.value.path()).costs.bad == 4
