"""The settings of the service."""

from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from expost.utils.settings import StrictModel, suggest_name


class ServiceSettings(StrictModel):
    """The options of `expost serve`. `aliases` maps a model name to its policy, or to None."""

    scorer: Path | None = None
    shadow_scorer: Path | None = None
    # The first is the default.
    policies: dict[str, Path] = Field(min_length=1)
    aliases: dict[str, str | None] = Field(default_factory=dict)
    host: str = "127.0.0.1"
    port: int = Field(default=8080, ge=0, le=65535)
    keys: Path | None = None
    log: str = "expost.db"
    spill_directory: Path | None = None
    keep_text: bool = False
    spot_check: float = Field(default=0.0, ge=0, le=1)
    max_spot_checks: int = Field(default=1000, ge=1)
    webhook: str | None = None
    retention_days: float | None = Field(default=None, gt=0)
    observe: bool = False
    trace: bool = False
    max_requests: int = Field(default=64, ge=1)
    max_waiting: int = Field(default=256, ge=0)
    max_escalations: int = Field(default=1000, ge=0)
    max_body_bytes: int = Field(4 * 2**20, ge=1)
    keep_alive_seconds: float = Field(default=2.0, gt=0)

    @field_validator("webhook")
    @classmethod
    def _validate_webhook(cls, webhook: str | None) -> str | None:
        if webhook is not None:
            url = urlsplit(webhook)
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError("give a URL that starts with https:// or http://")
        return webhook

    @model_validator(mode="after")
    def _validate_aliases(self) -> Self:
        for alias, policy in self.aliases.items():
            if not alias:
                raise ValueError("an alias needs a name, as in --alias NAME=POLICY")
            if policy is not None and policy not in self.policies:
                hint = suggest_name(policy, list(self.policies))
                raise ValueError(f"the alias {alias!r} names no policy: {policy!r}. {hint}")
        return self
