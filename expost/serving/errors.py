"""Errors, in OpenAI's format."""

import logging
import re

from starlette.exceptions import HTTPException

from expost.errors import (
    GeneratorError,
    InputError,
    LogError,
    NotFoundError,
    RejectedError,
    ScorerError,
)
from expost.serving.schemas.base import ErrorResponse

log = logging.getLogger(__name__)

# The details of a fault are for the operator's log: they name addresses and files.
FAULTS: dict[type, tuple[int, str]] = {
    GeneratorError: (502, "The generator failed."),
    ScorerError: (503, "The scorer failed."),
    LogError: (503, "The decision log is unavailable."),
}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def describe_error(error: Exception) -> tuple[int, ErrorResponse]:
    """Return the HTTP status and the body for `error`, and log it if it is a server fault."""
    code = None
    fault_type = next((base for base in type(error).__mro__ if base in FAULTS), None)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RejectedError):
        status, message = 400, "The generator rejected the request. Its own log says why."
        if re.search("context (length|size|window)", str(error)):
            code, message = "context_length_exceeded", "The request exceeds the model's context."
    elif isinstance(error, InputError):
        status, message = 404 if isinstance(error, NotFoundError) else 400, str(error)
    elif fault_type:
        log.warning("A request failed: %s", error)
        status, message = FAULTS[fault_type]
    else:
        log.error("A request failed unexpectedly.", exc_info=error)
        status, message = 500, "Internal error."
    error_type = ERROR_TYPES.get(
        status, "server_error" if status >= 500 else "invalid_request_error"
    )
    return status, {"error": {"message": message, "type": error_type, "param": None, "code": code}}
