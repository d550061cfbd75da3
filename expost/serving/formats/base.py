"""The interface of a response format."""

from collections.abc import Mapping
from typing import Any, Protocol

from expost.router.search.base import ReleasedText
from expost.serving.result import RoutingResult
from expost.serving.schemas.base import ErrorResponse


class Encoder(Protocol):
    """Encodes the response to one request: as one body, or as server-sent events."""

    # The decision's id.
    id: str

    def build_body(self, result: RoutingResult) -> Mapping[str, Any]:
        """Return the body of a response that is not streamed."""

    def encode_start(self) -> bytes:
        """Return the events that open a stream."""

    def encode_text(self, released: ReleasedText) -> bytes:
        """Return the events for text that is released before the decision."""

    def encode_result(self, result: RoutingResult) -> bytes:
        """Return the events that end a stream. After a retraction, they hold no text."""

    def encode_error(self, error: ErrorResponse) -> bytes:
        """Return the events that end a failed stream."""
