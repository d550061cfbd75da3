"""Read and parse request bodies, within limits on size, time and nesting."""

import asyncio
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from expost.errors import InputError
from expost.utils.settings import format_validation_error

BODY_TIMEOUT_SECONDS = 60
MAX_DEPTH = 64


class BodyReader:
    """Reads request bodies within a shared memory budget, so that reading needs no request slot.

    Over the budget, the oldest incomplete body gets a 408: stalled uploads can't block new ones.

    Args:
        max_body_bytes: The limit for one body.
        max_total_bytes: The limit for all incomplete bodies together.
        content_type: The only one accepted. A browser sends the default across sites only after a
            CORS preflight, which always fails. With another, the caller must check the origin.
    """

    def __init__(
        self, max_body_bytes: int, max_total_bytes: int, content_type: str = "application/json"
    ):
        self._content_type = content_type
        self._max_body_bytes, self._max_total_bytes = max_body_bytes, max_total_bytes
        # Bytes buffered by each incomplete body, oldest first.
        self._sizes: dict[asyncio.Timeout, int] = {}
        self._total_bytes = 0

    async def read(self, request: Request) -> bytearray:
        """Receive the body of `request`, without parsing it.

        Raises:
            HTTPException: The body has another content type, is too large, or stalled.
        """
        if not request.headers.get("content-type", "").lower().startswith(self._content_type):
            raise HTTPException(415, f"Send the body with `Content-Type: {self._content_type}`.")
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            return await self._receive(request)
        except TimeoutError, ClientDisconnect:
            raise HTTPException(408, "The body didn't arrive.", {"Connection": "close"}) from None

    async def _receive(self, request: Request) -> bytearray:
        body = bytearray()
        timeout = asyncio.timeout(BODY_TIMEOUT_SECONDS)
        try:
            async with timeout:
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
                    self._reserve(timeout, len(body))
        finally:
            self._total_bytes -= self._sizes.pop(timeout, 0)
        return body

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise HTTPException(413, f"The body is over {self._max_body_bytes:,} bytes.")

    def _reserve(self, timeout: asyncio.Timeout, size: int) -> None:
        self._total_bytes += size - self._sizes.get(timeout, 0)
        self._sizes[timeout] = size
        while self._total_bytes > self._max_total_bytes:
            oldest = next(other for other in self._sizes if other is not timeout)
            self._total_bytes -= self._sizes.pop(oldest)
            if not oldest.expired():
                oldest.reschedule(0)


def parse_body[Body: BaseModel](content: bytearray, schema: type[Body]) -> Body:
    """Parse `content` as JSON, and validate it.

    Raises:
        InputError: `content` is not JSON, is nested too deeply, or does not match `schema`.
    """
    try:
        data = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise InputError(f"The body is not JSON: {error}") from None
    _check_depth(data)
    return validate_body(data, schema)


def validate_body[Body: BaseModel](data: Any, schema: type[Body]) -> Body:
    """Return `data` as a `schema`, or raise an `InputError` that names the invalid field."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None


def _check_depth(data: Any) -> None:
    values = [data]
    for _ in range(MAX_DEPTH):
        children: list[Any] = []
        for value in values:
            if isinstance(value, dict):
                children += value.values()
            elif isinstance(value, list):
                children += value
        if not children:
            return
        values = children
    raise InputError(f"The body is nested more than {MAX_DEPTH} levels deep.")
