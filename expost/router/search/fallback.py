"""A stronger generator, which the router pays `costs.fallback` to draw one candidate from."""

import asyncio
import logging
import math

from expost.data.messages import Text
from expost.errors import GeneratorError, InputError
from expost.generator import Candidate, Generator, Sampling, open_generator
from expost.generator.base import request_deadline
from expost.generator.factory import GeneratorSpec, is_url
from expost.utils.concurrency import run_in_daemon_thread

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 60.0


class FallbackGenerator:
    """A generator with its own model, key and timeout. A server that is down is tried again later.

    Args:
        spec: A value for `open_generator`.
        model: Selects one of a server's models.
        key: The server's API key. The default is EXPOST_FALLBACK_KEY, and never the other
            generator's key.
        timeout: The seconds that one draw may take.

    Raises:
        InputError: `spec`, `model` or `timeout` is invalid.
        GeneratorError: A model in this process can't start.
    """

    def __init__(
        self,
        spec: GeneratorSpec,
        model: str | None = None,
        key: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ):
        if not 0 < timeout < math.inf:
            raise InputError(f"the fallback generator's timeout must be above 0, not {timeout}.")
        self.timeout = timeout
        self._spec, self._model = spec, model
        self._key = key
        self._generator: Generator | None = None
        try:
            self._open()
        except InputError as error:
            message = str(error).replace("--model", "--fallback-model")
            raise InputError(f"the fallback generator: {message}") from None
        except GeneratorError as error:
            if not (isinstance(spec, str) and is_url(spec)):
                raise
            log.warning("The fallback generator is down, and will be tried again: %s", error)

    @property
    def model(self) -> str | None:
        """The model's name, if it is known yet."""
        return self._generator.model if self._generator else self._model

    def get_identity(self, sampling: Sampling) -> str | None:
        """Name the distribution of its candidates. It is unknown until a server has answered."""
        return self._generator.get_identity(sampling) if self._generator else None

    async def draw_candidate(self, prompt: Text, sampling: Sampling) -> Candidate:
        """Draw one candidate within `timeout`.

        Raises:
            GeneratorError: The generator is down, timed out, or can't honour `sampling`.
        """
        try:
            async with asyncio.timeout(self.timeout) as timeout:
                with request_deadline.set(timeout.when()):
                    generator = self._generator or await run_in_daemon_thread(self._open)
                    generator.check(sampling)
                    return (await generator.sample(prompt, 1, sampling))[0]
        except TimeoutError:
            raise GeneratorError(f"it gave no answer within {self.timeout:g} s.") from None
        except InputError as error:
            # The message of a rejection may quote the prompt.
            raise GeneratorError(f"it refused the request ({type(error).__name__}).") from error

    async def is_up(self) -> bool:
        """Return whether the generator is connected and can take requests."""
        return self._generator is not None and await self._generator.is_up()

    async def close(self) -> None:
        """Close the generator, unless it was passed in as an object."""
        if self._generator is not None and self._generator is not self._spec:
            await self._generator.close()

    def _open(self) -> Generator:
        generator = open_generator(
            self._spec, self._model, key=self._key, key_variable="EXPOST_FALLBACK_KEY"
        )
        # Concurrent requests can each connect. The first one's generator is kept, and closed later.
        self._generator = self._generator or generator
        return self._generator
