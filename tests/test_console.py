"""The review routes and the console over HTTP, on two replicas of one log."""

import html
import re
import time

import httpx2
import pytest

from expost import Policy
from expost.decision_log import schema
from expost.decision_log.replay import replay_records
from expost.decision_log.store import DecisionLog
from expost.serving.console import security
from expost.serving.console.charts import Series, build_bar_chart
from expost.serving.console.rendering import format_number, format_percent
from support.certificates import make_certified_policy
from support.console import REVIEW_KEY, ConsoleClient, build_record
from support.mock_upstream import MockUpstream
from support.servers import wait_until
from support.serving import KEYS, serve

PAGES = ("/console", "/console/overview", "/console/what-if", "/console/what-if/file?bad=1")


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """The second replica has a further reviewer key, and the first has none for its caller."""
    directory = tmp_path_factory.mktemp("console")
    keys_path = directory / "keys.yaml"
    keys_path.write_text(
        "keys: {reviewer: {env: EXPOST_REVIEW_KEY, review: true}, old: {env: OLD, review: true}}"
    )
    settings = {"log": directory / "log.db", "keys": keys_path}
    with (
        serve(directory, None) as first,
        serve(directory / "second", None, environment=KEYS | {"OLD": "old"}, **settings) as second,
    ):
        yield first, second


@pytest.fixture
def service(replicas):
    return replicas[0]


@pytest.fixture
def store(service):
    store = DecisionLog(str(service.directory / "log.db"))
    with store.transaction() as connection:
        connection.execute(schema.decisions.delete())
        connection.execute(schema.spot_checks.delete())
    return store


@pytest.fixture
def console(service):
    return ConsoleClient(service.url)


def append_records(store, scores, count=1, **columns):
    store.append(records := [build_record(scores, **columns) for _ in range(count)])
    return [record["id"] for record in records]


def extract_text(response):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.text)).split())


def test_api_pages_with_totals(service, store):
    (spot_check,) = append_records(store, "0.99", spot_check=True)
    escalations = append_records(store, "0.6", 3, user="u1", metadata={"ticket": "T-1"})
    pages = [service.review(f"?limit=3&offset={offset}").json() for offset in (0, 3)]
    assert [(page["total"], page["has_more"]) for page in pages] == [(4, True), (4, False)]
    assert [row["id"] for page in pages for row in page["data"]] == [*escalations, spot_check]
    assert pages[0]["data"][0]["metadata"] == {"ticket": "T-1"}
    assert service.review("?kind=spot_check").json()["total"] == 1
    assert service.http.get(f"/v1/decisions/{spot_check}").json()["review"] is None
    assert service.http.get(f"/v1/reviews/{spot_check}").status_code == 403


def test_caller_sees_the_verdict_but_no_note_and_no_rejected_text(service, store):
    (decision_id,) = append_records(store, "0.6", answer="withheld")

    def settle(**verdict):
        assert service.review(f"/{decision_id}", note="private", **verdict).status_code == 200
        reply = service.http.get(f"/v1/decisions/{decision_id}")
        assert "private" not in reply.text and "withheld" not in reply.text
        assert time.time() - reply.json()["reviewed"] < 60
        assert service.review(f"/{decision_id}/undo", reviewer="Agent 2").status_code == 200
        return [reply.json()[name] for name in ("review", "reviewer", "message", "completion")]

    assert settle(approve=False) == ["rejected", "reviewer", "REFUSED", None]
    assert settle(approve=False, message="No.", reviewer="A") == ["rejected", "A", "No.", None]
    assert settle(correction="Better.") == ["corrected", "reviewer", None, "Better."]
    history = service.review(f"/{decision_id}/notes", note="last").json()["history"]
    assert (len(history), history[1]["reviewer"], history[1]["key"]) == (7, "Agent 2", "reviewer")


def test_pages_need_a_session(service, store):
    (decision_id,) = append_records(store, "0.6")
    for path in (*PAGES, f"/console/reviews/{decision_id}"):
        reply = service.http.get(path, headers={"Cookie": f"{security.COOKIE_NAME}=invented"})
        assert reply.status_code == 303
        assert reply.headers["location"].startswith("/console/sign-in?next=")
    reply = service.http.post(f"/console/reviews/{decision_id}", data={"action": "approve"})
    assert reply.status_code == 401
    reply = service.http.post("/console/sign-in", data={"key": KEYS["EXPOST_API_KEY"]})
    assert reply.status_code == 401 and "set-cookie" not in reply.headers


@pytest.mark.parametrize(
    ("next_url", "expected"),
    [("/console/overview?period=day", "/console/overview?period=day"), ("//a.test", "/console")],
)
def test_sign_in_sets_a_private_cookie_and_stays_in_the_console(service, next_url, expected):
    reply = httpx2.post(
        f"{service.url}/console/sign-in",
        params={"next": next_url},
        data={"key": REVIEW_KEY},
        headers={"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"},
    )
    assert reply.headers["location"] == expected
    attributes = set(reply.headers["set-cookie"].split("; "))
    assert attributes >= {"HttpOnly", "SameSite=lax", "Secure", "Path=/console"}
    assert REVIEW_KEY not in reply.headers["set-cookie"]


def test_session_works_on_every_replica_until_it_ends(replicas, store, console):
    def is_signed_in(client_cookies, replica):
        return httpx2.get(f"{replica.url}/console", cookies=client_cookies).status_code == 200

    cookies = dict(console.cookies)
    assert [is_signed_in(cookies, replica) for replica in replicas] == [True, True]
    console.submit("sign-out")
    assert [is_signed_in(cookies, replica) for replica in replicas] == [False, False]

    cookies = dict(ConsoleClient(replicas[1].url, key="old").cookies)
    assert [is_signed_in(cookies, replica) for replica in replicas] == [False, True]
    with store.transaction() as connection:
        connection.execute(schema.sessions.update().values(expires=time.time()))
    assert not is_signed_in(cookies, replicas[1])


@pytest.mark.parametrize(
    "headers", [{}, {"Origin": "http://other.test"}, {"Sec-Fetch-Site": "same-site"}]
)
def test_cross_site_forms_are_refused(service, store, console, headers):
    (decision_id,) = append_records(store, "0.6")
    csrf_token = console.csrf_token if headers else ConsoleClient(service.url).csrf_token
    form = {"action": "approve", "csrf_token": csrf_token}
    reply = console.post(f"/console/reviews/{decision_id}", data=form, headers=headers)
    assert (reply.status_code, store.get_record(decision_id)["review"]) == (403, "pending")
    if headers:
        reply = console.post("/console/sign-in", data={"key": REVIEW_KEY}, headers=headers)
        assert reply.status_code == 403


def test_sign_in_limit_is_per_address_and_expires(monkeypatch):
    limiter = security.SignInLimiter()
    for _ in range(2):
        for _ in range(security.MAX_FAILED_SIGN_INS):
            assert not limiter.get_wait_seconds("first")
            limiter.record_failure("first")
        assert limiter.get_wait_seconds("first") and not limiter.get_wait_seconds("second")
        later = time.monotonic() + security.SIGN_IN_WINDOW_SECONDS
        monkeypatch.setattr(time, "monotonic", lambda later=later: later)


def test_every_response_has_the_security_headers(service, store, console):
    statuses = dict.fromkeys((*PAGES, "/console/", "/console/static/console.js"), 200)
    for path in ("none", "static/app.py", "reviews/none", "overview?policy=x", "?page=0"):
        statuses[f"/console/{path}".replace("/?", "?")] = 404
    for path, status in statuses.items():
        reply = console.get(path)
        assert reply.status_code == status, path
        assert "default-src 'none'" in reply.headers["content-security-policy"]
    assert console.get("/console").headers["cache-control"] == "no-store"
    assert "/console" not in service.http.get("/openapi.json").text
    assert console.submit("next", skip="x" * 2**20).status_code == 413


def test_queue_pages_with_totals(store, console):
    assert "All caught up" in console.get("/console").text
    append_records(store, "0.6", 22)
    assert "1–20 of 22" in extract_text(console.get("/console"))
    assert "21–22 of 22" in extract_text(console.get("/console?page=99999999999999999999"))


def test_reviewers_get_different_items_and_the_second_verdict_is_refused(replicas, store, console):
    first_id, second_id = append_records(store, "0.6", 2)
    other = ConsoleClient(replicas[1].url, "Agent 2")
    assert console.submit("next").url.path.endswith(first_id)
    assert other.submit("next").url.path.endswith(second_id)
    assert "Agent 1 has this one open" in other.submit(f"reviews/{first_id}/claim").text
    assert "You approved" in console.submit(f"reviews/{first_id}", action="approve").text
    late = other.submit(f"reviews/{first_id}", action="correct", failed="label", correction="Mine")
    assert late.status_code == 409
    assert re.search("Approved by Agent 1.*Your unsaved text Mine", extract_text(late))
    assert store.get_record(first_id)["correction"] is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"action": "reject"}, "Tick at least one"),
        ({"action": "correct", "failed": "label", "correction": " "}, "Write the corrected"),
        ({"action": "correct", "failed": "label", "correction": "answer"}, "equals the original"),
        ({"action": "other"}, "Choose whether"),
    ],
)
def test_invalid_form_keeps_the_draft(store, console, fields, message):
    (decision_id,) = append_records(store, "0.6")
    reply = console.submit(f"reviews/{decision_id}", note="My draft", **fields)
    assert reply.status_code == 400 and message in reply.text and "My draft" in reply.text
    assert store.get_record(decision_id)["review"] == "pending"


def test_scores_of_a_spot_check_are_hidden_until_its_verdict(store, console):
    (decision_id,) = append_records(store, "0.987", spot_check=True)
    assert "0.987" not in console.get(f"/console/reviews/{decision_id}").text
    console.submit(f"reviews/{decision_id}", action="approve")
    assert "0.987" in console.get(f"/console/reviews/{decision_id}").text


def test_decision_without_a_scorer_is_reviewed_as_label(store, console):
    record = build_record("0.6", probability=None)
    record["search"] |= {"criteria": [], "in_use": [], "scores": [[]] * 4}
    store.append([record])
    assert "held back for a person" in console.get(f"/console/reviews/{record['id']}").text
    console.submit(f"reviews/{record['id']}", action="reject", failed="label")
    assert store.get_record(record["id"])["labels"] == {"label": 0}


def test_overview_counts_the_log(store, console):
    text = extract_text(console.get("/console/overview"))
    assert "Live risk is unknown, because spot checks are off" in text
    assert "No requests in this period" in text
    append_records(store, "0.99", 5, latency=0.2, out_of_distribution=False)
    append_records(store, "0.6", 2, latency=2.0, out_of_distribution=True)
    append_records(store, "0.1", 8, created=time.time() - 90 * 86_400)
    (spot_check,) = append_records(store, "0.95", spot_check=True, out_of_distribution=False)
    console.submit(f"reviews/{spot_check}", action="reject", failed="label")
    text = extract_text(console.get("/console/overview"))
    for expected in (
        "Requests 8 in this period Answered 75% 6 requests",
        "Waiting for review 2 ",
        "25% were flagged",
        "half took under 200 ms",
        "predicted 5% bad answers in 1 spot check, and reviewers found 100%",
    ):
        assert expected in text
    assert "Not answered 50% 8 requests" in extract_text(
        console.get("/console/overview?period=all")
    )


def test_what_if_matches_replay_and_changes_nothing(service, store, console, tmp_path):
    for scores, count in {"0.99": 4, "0.85": 3, "0.6": 2, "0.1": 1}.items():
        append_records(store, scores, count)
    policy_path = service.directory / "policy.yaml"
    original = policy_path.read_text()
    page = console.get("/console/what-if?bad=5&refuse=2&escalate=&sample=0.02")
    assert "Answered 40% 4 90% 9 (+5) Passed to a person 50% 5 0% 0 (−5)" in extract_text(page)

    assert "expected to be bad 1% 14.3%" in extract_text(page)

    download = console.get(html.unescape(re.search(r'download href="(.*?)"', page.text)[1]))
    (tmp_path / "offered.yaml").write_bytes(download.content)
    offered = Policy.load(tmp_path / "offered.yaml")
    assert offered == Policy.load(policy_path).replace(
        costs={"bad": 5, "refuse": 2, "sample": 0.02}
    )
    actions = replay_records(store.iter_records(), offered).actions
    assert actions["show", "show"] + actions["escalate", "show"] == 9
    assert policy_path.read_text() == original


@pytest.mark.parametrize("query", ["bad=", "bad=nan", "bad=1&sample=-1", "bad=1&refuse=", "bad=x"])
def test_what_if_explains_invalid_costs(console, query):
    reply = console.get(f"/console/what-if?{query}")
    assert reply.status_code == 400 and "” needs a" in reply.text and "Download" not in reply.text


def test_bars_stack_within_a_round_maximum():
    chart = build_bar_chart(
        [0, 1], [Series("a", "a", [30, None]), Series("b", "b", [15, 6])], format_number
    )
    assert chart.maximum == 60
    geometry = [(mark.center, round(mark.top), round(mark.height)) for mark in chart.marks]
    assert geometry == [(25, 50, 50), (25, 25, 25), (75, 90, 10)]
    assert list(map(format_percent, (0, 1e-5, 0.99999, 1))) == ["0%", "<0.1%", ">99.9%", "100%"]


def test_wrong_keys_block_sign_in_but_not_open_sessions(service, console):
    # The limit is per address, so this uses one that no other test does.
    transport = httpx2.HTTPTransport(local_address="127.0.0.2")
    with httpx2.Client(base_url=service.url, transport=transport) as client:
        keys = ["wrong"] * security.MAX_FAILED_SIGN_INS + [REVIEW_KEY]
        replies = [client.post("/console/sign-in", data={"key": key}) for key in keys]
        assert [reply.status_code for reply in replies[-2:]] == [401, 429]
        assert int(replies[-1].headers["retry-after"]) > 0
        client.cookies = console.cookies
        assert client.get("/console").status_code == 200


def test_bad_spot_checks_put_an_alarm_on_top(tmp_path):
    with serve(tmp_path, MockUpstream().url, make_certified_policy(), spot_check=1) as service:
        console = ConsoleClient(service.url)
        assert "unknown until somebody" in console.get("/console/overview").text
        assert "void this policy" in console.get("/console/what-if?bad=5&refuse=1").text
        for _ in range(10):
            console.submit(f"reviews/{service.ask('0.99').id}", action="reject", failed="label")
        wait_until(lambda: "1 alarm" in console.get("/console").text)
        wait_until(lambda: "10 of 10 reviewed" in console.get("/console/overview").text)
        text = extract_text(console.get("/console/overview"))
        assert re.search("Alarm: too many bad answers.*Live risk.*certificate is withdrawn", text)
