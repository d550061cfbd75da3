"""API keys, and the policies that each may use."""

import hashlib
import ipaddress
import os
from dataclasses import dataclass

from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import Request

from expost.errors import InputError
from expost.serving.settings import ServiceSettings
from expost.utils.settings import StrictModel, suggest_name

POLICY_HEADER = "X-Expost-Policy"


class KeyEntry(StrictModel):
    """One caller in the `--keys` file."""

    # The variable that holds the key, so that this file holds no secret.
    env: str
    policies: list[str] = Field(default_factory=list)
    review: bool = False


class KeysFile(StrictModel):
    """The `--keys` file."""

    keys: dict[str, KeyEntry] = Field(min_length=1)


@dataclass(frozen=True)
class Caller:
    """The owner of an API key. The first of `policies` is its default."""

    name: str
    policies: list[str]
    can_review: bool = False

    def select_policy(self, requested: str | None) -> str:
        """Return `requested`, or the default if it is None. Raises a 403 if it is not allowed."""
        name = requested or next(iter(self.policies), "")
        if name not in self.policies:
            allowed = ", ".join(self.policies) or "none"
            raise HTTPException(403, f"This key may use these policies: {allowed}.")
        return name


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Authenticator:
    """Maps API keys to callers. The keys come from `settings.keys`, or else the environment.

    Raises:
        InputError: A key is unset, shared or names an unknown policy, or `settings.host` is not
            loopback and there is no key.
    """

    def __init__(self, settings: ServiceSettings):
        policy_names = list(settings.policies)
        entries = (
            KeysFile.load(settings.keys).keys
            if settings.keys
            else _read_environment_keys(policy_names)
        )
        self._callers: dict[bytes, Caller] = {}
        for name, entry in entries.items():
            for policy in set(entry.policies) - set(policy_names):
                hint = suggest_name(policy, policy_names)
                raise InputError(f"{settings.keys}: keys.{name}: no policy {policy!r}. {hint}")
            key = os.environ.get(entry.env, "").strip()
            if not key or hash_key(key) in self._callers:
                raise InputError(f"the key of {name!r}: set its variable to a secret of its own.")
            self._callers[hash_key(key)] = Caller(name, entry.policies, entry.review)
        is_open = not settings.keys and "default" not in entries
        if is_open and not is_loopback(settings.host):
            raise InputError(
                f"--host {settings.host} is open to other machines, so it needs an API key. "
                "Set EXPOST_API_KEY, or pass --keys."
            )
        self._anonymous_caller = Caller("local", policy_names) if is_open else None

    def identify_caller(self, request: Request) -> Caller:
        """Return the owner of the request's key, or raise a 401."""
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (caller := self._callers.get(hash_key(key.strip()))):
            return caller
        # Checking the Host header prevents DNS rebinding from a web page.
        if self._anonymous_caller and is_loopback(request.url.hostname or ""):
            return self._anonymous_caller
        raise HTTPException(401, "Send an API key, as `Authorization: Bearer KEY`.")

    def get_reviewers(self) -> dict[bytes, Caller]:
        """Return the callers that may review, by the `hash_key` of their keys."""
        return {digest: caller for digest, caller in self._callers.items() if caller.can_review}

    def identify_reviewer(self, request: Request) -> Caller:
        """Like `identify_caller`, but raise a 403 unless the key may review."""
        caller = self.identify_caller(request)
        if not caller.can_review:
            raise HTTPException(403, "This needs a reviewer's key, such as EXPOST_REVIEW_KEY.")
        return caller


def _read_environment_keys(policies: list[str]) -> dict[str, KeyEntry]:
    if len(policies) > 1:
        raise InputError("with several policies, pass --keys to say which key may use which.")
    entries = {
        "default": KeyEntry(env="EXPOST_API_KEY", policies=policies),
        "reviewer": KeyEntry(env="EXPOST_REVIEW_KEY", review=True),
    }
    return {name: entry for name, entry in entries.items() if entry.env in os.environ}


def hash_key(key: str) -> bytes:
    """Return the digest that `key` is compared by, so that lookup time reveals nothing."""
    return hashlib.sha256(key.encode()).digest()
