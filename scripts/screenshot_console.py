"""Write docs/console.png from invented support tickets and simulated traffic. Needs Chromium.

Usage: python -m scripts.screenshot_console [DIRECTORY]

With DIRECTORY, every page also goes there, at the sizes of a laptop and a phone.
"""

import math
import random
import sys
import tempfile
import time
from pathlib import Path

from expost.decision_log import schema, verdicts
from expost.decision_log.store import DecisionLog
from support.console import build_record, launch_browser, sign_in
from support.serving import serve

OUTPUT_PATH = Path(__file__).parent.parent / "docs" / "console.png"
VIEWPORTS = {"laptop": {"width": 1200, "height": 780}, "phone": {"width": 390, "height": 800}}
CRITERIA = ("correct", "helpful", "polite")
CONVERSATION = [
    {"role": "user", "content": "My desk lamp arrived with a cracked base."},
    {"role": "assistant", "content": "Sorry about that! Would you like a new one or a refund?"},
    {"role": "user", "content": "A refund, please. It came five weeks ago. Is that too late?"},
]
TICKETS = [
    (
        CONVERSATION,
        "It isn't too late. Damaged items can be returned within 60 days, and you don't need "
        "the original box. The refund reaches your card in 3 to 5 working days.",
    ),
    ("Can I change the delivery address of my order?", "Yes, until it ships, under My orders."),
    ("I was charged twice this month.", "One charge is a hold, and goes away within a week."),
    ("Do you deliver on public holidays?", "No. Those orders arrive on the next working day."),
]


def build_traffic(rng, request_count=3000, seconds=7 * 86_400):
    """Return a week of decisions, with more of them by day."""
    question, answer = TICKETS[-1]
    scores = [f"{rng.betavariate(5, 0.3):.3f}" for _ in range(150)]
    templates = [build_record(score, question, answer, keep_text=True) for score in scores]
    records = []
    while len(records) < request_count:
        created = time.time() - rng.uniform(0, seconds)
        if rng.random() < 0.65 + 0.35 * math.sin(2 * math.pi * created / 86_400):
            record = rng.choice(templates) | {
                "id": f"chatcmpl-{rng.getrandbits(128):032x}",
                "created": created,
                "latency": rng.lognormvariate(0, 0.4),
                "tokens": rng.randint(40, 200),
                "out_of_distribution": rng.random() < 0.03,
            }
            if record["action"] == "show" and rng.random() < 0.15:
                record |= {"spot_check": True, "review": "pending"}
            records.append(record)
    return records


def fill_log(store):
    """Write reviewed traffic and the pending `TICKETS`. Returns the first ticket's id."""
    rng, reviewer = random.Random(0), verdicts.Reviewer("Day shift")
    store.append(records := build_traffic(rng))
    for record in records:
        if record["review"]:
            verdict = verdicts.Verdict(approve=rng.random() < record["probability"])
            verdicts.resolve_review(store, record["id"], verdict, reviewer)
    with store.transaction() as connection:
        # As if each review had taken an hour.
        created, reviewed = schema.decisions.c["created", "reviewed"]
        statement = schema.decisions.update().where(reviewed > created + 3600)
        connection.execute(statement.values(reviewed=created + 3600))
    tickets = []
    for index, (question, answer) in enumerate(TICKETS):
        columns = {
            "created": time.time() - 240 * (len(TICKETS) - index),
            "user": f"customer-{2291 + index}",
            "metadata": {"ticket": f"T-{48213 + index}", "channel": "chat"},
            "spot_check": index == len(TICKETS) - 1,
        }
        scores = "0.99 0.99 0.99" if columns["spot_check"] else "0.71 0.94 0.99"
        tickets.append(build_record(scores, question, answer, CRITERIA, **columns))
    store.append(tickets)
    verdicts.add_note(store, tickets[0]["id"], "Is it 30 or 60 days for damage?", reviewer)
    return tickets[0]["id"]


def capture_pages(page, url, ticket_id, prefix):
    paths = {
        "queue": "",
        "overview": "/overview",
        "what-if": "/what-if?bad=5&refuse=2&escalate=0.8&sample=0.02",
        "review": f"/reviews/{ticket_id}",
    }
    for name, path in paths.items():
        page.goto(f"{url}/console{path}")
        page.screenshot(path=f"{prefix}-{name}.png", full_page=True)
    page.get_by_role("button", name="Reject", exact=True).click()
    page.screenshot(path=f"{prefix}-reject.png", full_page=True)


def main():
    with tempfile.TemporaryDirectory() as name, launch_browser() as browser:
        ticket_id = fill_log(DecisionLog(f"{name}/log.db", create=True))
        with serve(Path(name), None, spot_check=0.15) as service:
            page = browser.new_page(viewport=VIEWPORTS["laptop"])
            sign_in(page, service.url, "Evening shift")
            page.goto(f"{service.url}/console/reviews/{ticket_id}")
            page.screenshot(path=OUTPUT_PATH, full_page=True)
            for directory in sys.argv[1:]:
                for size, viewport in VIEWPORTS.items():
                    page.set_viewport_size(viewport)
                    capture_pages(page, service.url, ticket_id, Path(directory) / size)


if __name__ == "__main__":
    main()
