"""Send verdicts to the operator's URL, signed as in the Standard Webhooks specification."""

import asyncio
import base64
import binascii
import hmac
import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import aiohttp
import orjson

from expost.decision_log.records import Record
from expost.decision_log.store import DAY_SECONDS, DecisionLog
from expost.decision_log.writer import call_with_timeout
from expost.errors import InputError, LogError
from expost.monitoring import outbox
from expost.monitoring.outbox import Delivery
from expost.utils.concurrency import DaemonWorker

log = logging.getLogger(__name__)

SECRET_VARIABLE = "EXPOST_WEBHOOK_SECRET"
ENCODED_SECRET_PREFIX = "whsec_"
POLL_SECONDS = 0.5
BATCH_SIZE = 16
REQUEST_TIMEOUT_SECONDS = 10
# After this long, another replica takes over from one that was killed during an attempt.
LEASE_SECONDS = 30
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 600
MAX_EVENT_AGE_SECONDS = 3 * DAY_SECONDS


def read_secret() -> bytes:
    """Return the signing key. Raises `InputError` if its variable is unset or malformed."""
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    key = os.fsencode(secret)
    if secret.startswith(ENCODED_SECRET_PREFIX):
        try:
            key = base64.b64decode(key[len(ENCODED_SECRET_PREFIX) :], validate=True)
        except binascii.Error:
            raise InputError(
                f"{SECRET_VARIABLE} starts with {ENCODED_SECRET_PREFIX}, but is not base64."
            ) from None
    if not key:
        raise InputError(f"--webhook signs its requests: set {SECRET_VARIABLE} to a random secret.")
    return key


def build_signed_headers(key: bytes, event_id: str, body: bytes) -> dict[str, str]:
    """Return the headers of one attempt to send `body`."""
    timestamp = str(int(time.time()))
    signature = hmac.digest(key, f"{event_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": event_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


class WebhookSender:
    """Delivers the outbox at least once, in order for each decision.

    Args:
        store: The decision log, which holds the outbox.
        url: Receives a POST for each verdict and undo. It may hold a token, so it is never logged.
        describe_outcome: Returns what the app may see of a decision.

    Attributes:
        result_counts: The attempts that were `delivered` or `failed`, and the `expired` events.
        backlog_count: The events in the outbox at the last poll.

    Raises:
        InputError: The secret is unset or malformed.
    """

    def __init__(self, store: DecisionLog, url: str, describe_outcome: Callable[[Record], Record]):
        self._store, self._url, self._describe_outcome = store, url, describe_outcome
        self._key = read_secret()
        self._worker = DaemonWorker("expost-webhook")
        self.result_counts = Counter(delivered=0, failed=0, expired=0)
        self.backlog_count = 0

    async def run_delivery_loop(self) -> None:
        """Send due events until cancelled."""
        timeout = aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout) as session:
            while True:
                deliveries: list[Delivery] = []
                # The log writer and `/ready` report an unavailable log.
                with suppress(LogError):
                    await self._delete_expired_events()
                    deliveries = await self._call(
                        outbox.claim_deliveries, BATCH_SIZE, LEASE_SECONDS
                    )
                    async with asyncio.TaskGroup() as tasks:
                        for delivery in deliveries:
                            tasks.create_task(self._deliver(session, delivery))
                    self.backlog_count = await self._call(outbox.count_events)
                if len(deliveries) < BATCH_SIZE:
                    await asyncio.sleep(POLL_SECONDS)

    async def _delete_expired_events(self) -> None:
        if count := await self._call(outbox.delete_expired_events, MAX_EVENT_AGE_SECONDS):
            log.warning("%d verdicts are over 3 days old, and are not sent to the webhook.", count)
            self.result_counts["expired"] += count

    async def _deliver(self, session: aiohttp.ClientSession, delivery: Delivery) -> None:
        decision_id = delivery.record["id"]
        try:
            failure = await self._post_event(session, delivery)
        except asyncio.CancelledError:
            # At shutdown, end the lease, so that the next start needn't wait for it.
            with suppress(LogError):
                await self._call(outbox.postpone_delivery, delivery, 0)
            raise
        if failure is None:
            await self._call(outbox.complete_delivery, delivery)
            self.result_counts["delivered"] += 1
            return
        if delivery.attempt_count == 1:
            log.warning("The webhook failed for %s, and is retried: %s.", decision_id, failure)
        delay = min(
            FIRST_RETRY_SECONDS * 2 ** min(delivery.attempt_count - 1, 30), MAX_RETRY_SECONDS
        )
        await self._call(outbox.postpone_delivery, delivery, delay)
        self.result_counts["failed"] += 1

    async def _post_event(self, session: aiohttp.ClientSession, delivery: Delivery) -> str | None:
        """Send the decision's review state. Returns why that failed, or None."""
        record = delivery.record
        event = {
            "type": f"review.{'undone' if record['review'] == 'pending' else record['review']}",
            "timestamp": datetime.fromtimestamp(delivery.created, UTC),
            "data": self._describe_outcome(record)
            | {name: record[name] for name in ("caller", "policy", "labels")},
        }
        body = orjson.dumps(event)
        headers = build_signed_headers(self._key, f"{record['id']}-{delivery.last_id}", body)
        try:
            async with session.post(
                self._url, data=body, headers=headers, allow_redirects=False
            ) as response:
                return None if 200 <= response.status < 300 else f"HTTP {response.status}"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return type(error).__name__

    async def _call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        return await call_with_timeout(self._worker, self._store, work, self._store, *arguments)
