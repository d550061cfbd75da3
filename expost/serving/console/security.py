"""Session tokens, the checks against cross-site requests, and the limit on sign-in attempts."""

import hmac
import math
import time
from collections import OrderedDict
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import Request

from expost.decision_log.records import Record
from expost.decision_log.verdicts import Reviewer

COOKIE_NAME = "expost_session"
SESSION_SECONDS = 12 * 3600
MAX_FAILED_SIGN_INS = 10
SIGN_IN_WINDOW_SECONDS = 60
MAX_TRACKED_ADDRESSES = 10_000
CROSS_SITE_MESSAGE = "This form is out of date, or came from another site. Reload and try again."


@dataclass(frozen=True, slots=True)
class Session:
    """A signed-in reviewer. `id` is stored in the log, and `csrf_token` is in each form."""

    id: str
    reviewer: Reviewer
    csrf_token: str

    @property
    def claim(self) -> Record:
        """What marks a review as open in this session."""
        return {"session": self.id, "reviewer": self.reviewer.name}

    def check_csrf_token(self, token: str) -> None:
        """Raise a 403 unless `token` is this session's."""
        if not hmac.compare_digest(token.encode(), self.csrf_token.encode()):
            raise HTTPException(403, CROSS_SITE_MESSAGE)


def derive_session_id(key_digest: bytes, token: str) -> str:
    """Return the id for the cookie `token`. Replacing the reviewer key ends its sessions."""
    return hmac.new(key_digest, token.encode(), "sha256").hexdigest()


def derive_csrf_token(token: str) -> str:
    """Return the form token for the cookie `token`."""
    return hmac.new(token.encode(), b"csrf", "sha256").hexdigest()


def check_same_origin(request: Request) -> None:
    """Raise a 403 if a browser sent `request` from another origin."""
    # Browsers send Sec-Fetch-Site only to HTTPS and loopback. A proxy can't invalidate it.
    if site := request.headers.get("sec-fetch-site"):
        is_same_origin = site == "same-origin"
    else:
        origin = request.headers.get("origin")
        host = request.headers.get("host")
        is_same_origin = origin in (None, f"http://{host}", f"https://{host}")
    if not is_same_origin:
        raise HTTPException(403, CROSS_SITE_MESSAGE)


def uses_tls(request: Request) -> bool:
    """Return whether the browser that posted `request` uses HTTPS, perhaps to a proxy."""
    return request.headers.get("origin", request.url.scheme).startswith("https")


class SignInLimiter:
    """Allows an address `MAX_FAILED_SIGN_INS` failures in `SIGN_IN_WINDOW_SECONDS`."""

    def __init__(self) -> None:
        # The end of each address's window and its failures, in order of the window's start.
        self._windows: OrderedDict[str, tuple[float, int]] = OrderedDict()

    def get_wait_seconds(self, address: str) -> int:
        """Return how long `address` must wait before its next attempt, or 0."""
        end_time, failure_count = self._windows.get(address, (0.0, 0))
        if failure_count < MAX_FAILED_SIGN_INS:
            return 0
        return max(0, math.ceil(end_time - time.monotonic()))

    def record_failure(self, address: str) -> None:
        """Count a wrong key from `address`."""
        end_time, failure_count = self._windows.get(address, (0.0, 0))
        if end_time <= (now := time.monotonic()):
            self._windows.pop(address, None)
            end_time, failure_count = now + SIGN_IN_WINDOW_SECONDS, 0
        self._windows[address] = end_time, failure_count + 1
        if len(self._windows) > MAX_TRACKED_ADDRESSES:
            self._windows.popitem(last=False)
