"""Bodies of the routes that describe the service."""

from typing import Literal, NotRequired, TypedDict


class ModelCard(TypedDict):
    """A model name or alias that the service accepts."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(TypedDict):
    """The generator's model and its aliases."""

    object: Literal["list"]
    data: list[ModelCard]


class Health(TypedDict):
    """The reply of the liveness probe."""

    status: Literal["ok"]


class Readiness(TypedDict):
    """Whether each component works. `generator` is absent if the service has none."""

    generator: NotRequired[bool]
    scorer: bool
    log: bool
    tasks: bool


class PolicyStatus(TypedDict):
    """The versions in force.

    `error` says why an edited file or a new scorer is not, and `scorer_error` why the scorer's
    directory fails to load.
    """

    name: str
    version: str
    scorer_version: str
    error: str | None
    scorer_error: str | None
    certificate_mismatch: str | None


class PolicyList(TypedDict):
    """The policies that the caller may use."""

    data: list[PolicyStatus]
