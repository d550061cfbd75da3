"""expost's exception hierarchy."""


class ExpostError(Exception):
    """The base class. The message is written for the user, and is shown without a traceback."""


class InputError(ExpostError, ValueError):
    """Invalid data, settings or arguments. The message gives the location and the fix."""


class NotFoundError(InputError):
    """The requested model or decision does not exist."""


class RejectedError(InputError):
    """The generator rejected a request. The message may quote an unscored candidate."""


class LogError(ExpostError):
    """The decision log can't be read or written."""


class GeneratorError(ExpostError):
    """The generator was unreachable, timed out, or returned an invalid response."""


class ScorerError(ExpostError):
    """The scorer produced no usable score."""


def make_missing_extra_error(extra: str) -> InputError:
    """Return an error that explains how to install the optional dependency group `extra`."""
    return InputError(
        f"this needs the `{extra}` extra. In expost's directory, run: pip install '.[{extra}]'"
    )


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type name if it has no message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
