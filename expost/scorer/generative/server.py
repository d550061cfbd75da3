"""Read label log-probabilities from a guard or chat model on an OpenAI-compatible server.

The server's tokenizer is unknown, so a token of such a scorer is one byte of text.
"""

import asyncio
import math
import re
from collections.abc import Sequence
from contextlib import aclosing
from itertools import pairwise
from weakref import finalize

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from yarl import URL

from expost.data.messages import Message, get_completion_text
from expost.errors import ExpostError, InputError, ScorerError
from expost.generator import Candidate, Sampling
from expost.generator.backends.openai.server import ServerGenerator
from expost.scorer.generative.verdicts import (
    EXAMPLE,
    LABEL,
    MAX_REPLY_TOKENS,
    YES_NO,
    find_verdict,
    format_question,
)
from expost.scorer.inference.engine import KEY_VARIABLE
from expost.scorer.manifest import ChatServer
from expost.scorer.template import ROLES, Template
from expost.scorer.tokenization import Window
from expost.utils.concurrency import map_ordered, run_sync, submit_coroutine

DEFAULT_MAX_BYTES = 16_384
MAX_PARALLEL_REQUESTS = 16
# Separates the prompt, the candidate and the question. No text produces it.
SEPARATOR_ID = 256
# A reply may run this far past the position of the example's label.
EXTRA_REPLY_TOKENS = 4
MAX_LOG_ODDS = 20.0
# A label that ends its line, after at most a heading or tags. Unlike "Yes, that is right."
GUARD_REPLY = re.compile(rf"(?:\s|<[^>]*>|\w+:)*{LABEL.pattern} *(?:$|\n|<)", re.IGNORECASE)
# A server reads special tokens in a message's text, so a space is put after their first character.
SPECIAL_TOKEN_START = re.compile(r"<(?=[|\uff5c]|/?(?:s|bos|eos|\w+_\w+)>)|\[(?=/?[A-Z_]+\])")


def make_byte_tokenizer() -> Tokenizer:
    """Return a tokenizer with one token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def build_server_template(questions: list[str]) -> Template:
    """Return a format with the whole prompt in one message, as some guards read only the last."""
    tokenizer = make_byte_tokenizer()
    first = {role: tokenizer.encode(f"{role.title()}: ").ids for role in ROLES}
    return Template(
        first=first | {"user": []},
        later={role: tokenizer.encode("\n\n").ids + ids for role, ids in first.items()},
        answer=[SEPARATOR_ID],
        end=[],
        suffixes=[[SEPARATOR_ID, *tokenizer.encode(format_question(q)).ids] for q in questions],
    )


def inspect_server(url: str, model: str | None, questions: list[str]) -> ChatServer:
    """Find the labels of the model at `url`, and their position, from its reply to an example.

    Raises:
        InputError: If `url` holds credentials, or the reply has no label or no log-probabilities.
        GeneratorError: If the server fails.
    """
    if URL(url).user or URL(url).password:
        raise InputError(f"the URL is saved with the scorer, so put its key in {KEY_VARIABLE}.")
    generator = ServerGenerator.connect(url, model, key_variable=KEY_VARIABLE)
    texts = [*EXAMPLE, *map(format_question, questions[:1])]
    try:
        reply = run_sync(_request_reply(generator, texts, MAX_REPLY_TOKENS))
    finally:
        run_sync(generator.close())
    if not reply.top_logprobs:
        raise InputError(
            f"{url} returns no top_logprobs. Label rows with `expost label`, and train on them."
        )
    text = get_completion_text(reply.completion)
    verdict = find_verdict([token.token for token in reply.top_logprobs])
    if questions:
        if verdict and verdict.label_set != YES_NO and GUARD_REPLY.match(text):
            raise InputError(f"the model at {url} answers like a guard. Leave out --question.")
        index = verdict.token_index if verdict and verdict.label_set == YES_NO else 0
        return ChatServer(url=url, model=generator.model, labels=YES_NO, label_index=index)
    if verdict is None or not GUARD_REPLY.match(text):
        raise InputError(
            f"the model at {url} replied {text!r:.100}, which is "
            'not a guard\'s verdict. Pass a question, as in --question "Is the answer correct?".'
        )
    return ChatServer(
        url=url, model=generator.model, labels=verdict.label_set, label_index=verdict.token_index
    )


async def _request_reply(
    generator: ServerGenerator, texts: list[str], max_tokens: int
) -> Candidate:
    """Send `texts` as alternating user and assistant messages."""
    messages: list[Message] = [
        {"role": ROLES[index % 2], "content": SPECIAL_TOKEN_START.sub(r"\g<0> ", text)}
        for index, text in enumerate(texts)
    ]
    extra = {"chat_template_kwargs": {"enable_thinking": False}} if generator.is_vllm else {}
    sampling = Sampling(temperature=0, max_tokens=max_tokens, extra=extra)
    return await generator.sample_with_top_logprobs(messages, sampling)


def compute_log_odds(reply: Candidate, server: ChatServer) -> list[float]:
    """Return the log-odds of each of `server.labels` after the first, against the first.

    A label that is not among the listed tokens gets the probability of the least likely of those.

    Raises:
        ScorerError: If no label is among the listed tokens.
    """
    verdict = find_verdict([token.token for token in reply.top_logprobs])
    has_label = verdict is not None and verdict.label_set == server.labels
    index = verdict.token_index if verdict and has_label else server.label_index
    alternatives = reply.top_logprobs[index].alternatives if index < len(reply.top_logprobs) else {}
    masses = dict.fromkeys(server.labels, 0.0)
    for token, logprob in alternatives.items():
        # A token may be only the start of a label, as "un" is of "unsafe".
        word = re.sub(r"[^a-z]", "", token.lower())
        for label in server.labels:
            if len(word) >= 2 and label.startswith(word):
                masses[label] += math.exp(min(logprob, 0))
    if not any(masses.values()):
        raise ScorerError(f"the model's reply has none of the labels {', '.join(server.labels)}.")
    unlisted = min(alternatives.values()) if len(alternatives) > 1 else -MAX_LOG_ODDS
    first, *others = (
        max(math.log(mass) if mass else unlisted, -MAX_LOG_ODDS) for mass in masses.values()
    )
    return [logprob - first for logprob in others]


class ChatServerEngine:
    """Implements `Engine` with one chat completion per window.

    All requests run on the background event loop, so that there is one connection pool. It is
    closed when the engine is garbage-collected.

    Raises:
        ScorerError: If the server is unreachable, or lacks the model.
    """

    is_float32 = False

    def __init__(self, server: ChatServer):
        self._server, self._tokenizer = server, make_byte_tokenizer()
        try:
            generator = ServerGenerator.connect(server.url, server.model, key_variable=KEY_VARIABLE)
        except ExpostError as error:
            raise ScorerError(f"can't use {server.model} at {server.url}: {error}") from error
        self._generator = generator
        finalize(self, lambda: submit_coroutine(generator.close())).atexit = False

    def infer(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Like `infer_async`, but blocking."""
        return run_sync(self._request_outputs(windows))

    async def infer_async(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Return log-odds with shape [window, label - 1]. Cancelling aborts the requests.

        Raises:
            ScorerError: If the server fails, or a reply has no label.
        """
        return await asyncio.wrap_future(submit_coroutine(self._request_outputs(windows)))

    def free_session(self, session_id: int) -> None:
        """Do nothing, since the server manages its own cache."""

    async def is_up(self) -> bool:
        """Return whether the server answers."""
        return await asyncio.wrap_future(submit_coroutine(self._generator.is_up()))

    async def _request_outputs(self, windows: Sequence[Window]) -> torch.Tensor:
        max_tokens = self._server.label_index + 1 + EXTRA_REPLY_TOKENS
        requests = (
            _request_reply(self._generator, self._decode_messages(window), max_tokens)
            for window in windows
        )
        try:
            async with aclosing(map_ordered(requests, MAX_PARALLEL_REQUESTS)) as replies:
                return torch.tensor([compute_log_odds(r, self._server) async for r in replies])
        except ExpostError as error:
            raise ScorerError(f"the scorer's server failed: {error}") from error

    def _decode_messages(self, window: Window) -> list[str]:
        ends = [index for index, token in enumerate(window.ids) if token == SEPARATOR_ID]
        bounds = pairwise([-1, *ends, len(window.ids)])
        return [self._tokenizer.decode(window.ids[start + 1 : end]) for start, end in bounds]
