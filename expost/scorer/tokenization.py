"""Turn a prompt and a candidate into token sequences that fit the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

from tokenizers import Tokenizer

from expost.data.messages import Text
from expost.errors import InputError
from expost.scorer.template import Template

MIN_TEXT_TOKENS = 16
SYSTEM_ROLES = ("system", "developer")

# A message's role and token ids.
Turn = tuple[str, list[int]]


class _Prompt(NamedTuple):
    ids: list[int]
    system_length: int


@dataclass(frozen=True, slots=True)
class Window:
    """One input sequence of the model.

    Attributes:
        ids: The token ids.
        start: The index of the completion's first token.
        is_finished: False if the completion is a prefix, and so has no end marker.
        system_length: The number of leading tokens that requests share: a guard's
            instructions, and a whole system message.
    """

    ids: list[int]
    start: int
    is_finished: bool = True
    system_length: int = 0

    def get_prefix(self, length: int) -> Window:
        """Return the unfinished window of the first `length` tokens, the prompt included."""
        return Window(self.ids[:length], self.start, False, self.system_length)


@dataclass(frozen=True, slots=True)
class RenderedCandidate:
    """A tokenized candidate.

    Attributes:
        windows: One window, or several overlapping ones that cover a long completion.
        prompt_cut: Whether the prompt was shortened.
    """

    windows: list[Window]
    prompt_cut: bool

    @property
    def truncated(self) -> bool:
        """Whether the prompt was shortened or the candidate was split into windows."""
        return self.prompt_cut or len(self.windows) > 1

    @property
    def position(self) -> int:
        """The number of tokens after the prompt in the first window."""
        return len(self.windows[0].ids) - self.windows[0].start


@dataclass
class TruncationStats:
    """Counts the candidates with a shortened prompt, and those scored in several windows."""

    prompts: int = 0
    candidates: int = 0

    def count(self, rendered: Sequence[RenderedCandidate]) -> None:
        """Add `rendered` to the counts."""
        self.prompts += sum(candidate.prompt_cut for candidate in rendered)
        self.candidates += sum(len(candidate.windows) > 1 for candidate in rendered)

    def __bool__(self) -> bool:
        return bool(self.prompts or self.candidates)

    def __str__(self) -> str:
        return (
            f"The prompt was shortened for {self.prompts:,} candidates, and "
            f"{self.candidates:,} long candidates were scored in overlapping windows."
        )


class Renderer:
    """Tokenizes candidates with `template`, into windows of at most `max_length` tokens.

    Raises:
        InputError: If `max_length` leaves too few tokens for text.
    """

    def __init__(self, tokenizer: Tokenizer, template: Template, max_length: int):
        self.template = template
        self.max_length = max_length
        suffix = max(template.suffixes, key=len, default=[])
        fixed_parts = template.preamble, template.answer, template.end, suffix
        self._token_budget = max_length - sum(map(len, fixed_parts))
        if self._token_budget < MIN_TEXT_TOKENS:
            raise InputError(
                f"max_length {max_length} leaves under {MIN_TEXT_TOKENS} tokens for text. Raise it."
            )
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True
        # Some vocabularies also hold their special tokens as ordinary pieces, which text could
        # then produce. Such a token is replaced by the tokens of its characters.
        self._special_token_escapes: dict[int, list[int]] = {}
        for token_id, token in tokenizer.get_added_tokens_decoder().items():
            if token.special and "unk" not in token.content.lower():
                character_ids = self._encode_batch(list(token.content))
                self._special_token_escapes[token_id] = list(chain.from_iterable(character_ids))

    def render(
        self, candidates: Sequence[tuple[Text, Text]], finished: Sequence[bool] | None = None
    ) -> list[RenderedCandidate]:
        """Tokenize (prompt, completion) pairs, each distinct text once.

        Args:
            candidates: (prompt, completion) pairs.
            finished: Per candidate, false to omit the end marker. By default all are true.
        """
        prompts = [self.template.format_prompt(prompt) for prompt, _ in candidates]
        completions = [self.template.format_completion(completion) for _, completion in candidates]
        texts = list({*completions, *(text for prompt in set(prompts) for _, text in prompt)})
        encodings = map(self._escape_special_tokens, self._encode_batch(texts))
        ids_by_text = dict(zip(texts, encodings, strict=True))

        @cache
        def render_prompt(prompt: tuple[tuple[str, str], ...], budget: int | None) -> _Prompt:
            turns = [(role, ids_by_text[text]) for role, text in prompt]
            ids = self._join_turns(turns) if budget is None else self._shorten(turns, budget)
            has_system = turns and turns[0][0] in SYSTEM_ROLES
            system_ids = self._join_turns(turns[:1]) if has_system else []
            return _Prompt(ids, len(system_ids) if ids[: len(system_ids)] == system_ids else 0)

        rows = zip(prompts, completions, finished or [True] * len(prompts), strict=True)
        return [
            self._fit_windows(partial(render_prompt, prompt), ids_by_text[completion], is_finished)
            for prompt, completion, is_finished in rows
        ]

    def decode(self, prefix: RenderedCandidate) -> str:
        """Return the completion's text in the first window of an unfinished candidate."""
        window = prefix.windows[0]
        return str(self._tokenizer.decode(window.ids[window.start :]))

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _escape_special_tokens(self, ids: list[int]) -> list[int]:
        escapes = self._special_token_escapes
        if escapes.keys().isdisjoint(ids):
            return ids
        return [part for token in ids for part in escapes.get(token, [token])]

    def _fit_windows(
        self,
        render_prompt: Callable[[int | None], _Prompt],
        completion: list[int],
        is_finished: bool,
    ) -> RenderedCandidate:
        """Shorten the prompt if needed, and then split `completion` into windows if needed."""
        prompt = render_prompt(None)
        prompt_cut = False
        if len(prompt.ids) + len(completion) > self._token_budget:
            # A multiple of `step`, so that a prompt's candidates mostly share one shortened form.
            step = self._token_budget // 8
            prompt_budget = (self._token_budget - len(completion)) // step * step
            prompt_budget = prompt_budget if prompt_budget > 0 else 3 * step
            prompt_cut = len(prompt.ids) > prompt_budget
            if prompt_cut:
                prompt = render_prompt(prompt_budget)
        width = self._token_budget - len(prompt.ids)
        last_offset = max(0, len(completion) - width)
        context = self.template.preamble + prompt.ids + self.template.answer
        system_length = len(self.template.preamble) + prompt.system_length
        end_marker = self.template.end if is_finished else []
        windows = []
        for offset in chain(range(0, last_offset, width * 3 // 4 or 1), [last_offset]):
            ids = context + completion[offset : offset + width] + end_marker
            windows.append(Window(ids, len(context), is_finished, system_length))
        return RenderedCandidate(windows, prompt_cut)

    def _get_header(self, role: str, is_first: bool = False) -> list[int]:
        headers = self.template.first if is_first else self.template.later
        return headers.get("system" if role == "developer" else role, headers["tool"])

    def _join_turns(self, prompt: list[Turn], is_start: bool = True) -> list[int]:
        joined: list[int] = []
        for index, (role, ids) in enumerate(prompt):
            header = self._get_header(role, is_start and index == 0)
            if is_start and index == 1 and role == "user" and prompt[0][0] in SYSTEM_ROLES:
                header = self.template.user_after_system or header
            joined += header + ids
        return joined

    def _shorten(self, prompt: list[Turn], max_tokens: int) -> list[int]:
        """Fit `prompt` into `max_tokens` tokens.

        The current exchange (the last user turn and the turns after it) has priority. Older turns
        are dropped first, oldest first, and then the middle of the system message.
        """
        user_indices = [index for index, (role, _) in enumerate(prompt) if role == "user"]
        exchange_start = user_indices[-1] if user_indices else len(prompt) - 1
        has_system = exchange_start > 0 and prompt[0][0] in SYSTEM_ROLES
        system = prompt[:1] if has_system else []

        excess = len(self._join_turns(prompt)) - max_tokens
        first_kept = len(system)
        while excess > 0 and first_kept < exchange_start:
            role, ids = prompt[first_kept]
            excess -= len(self._get_header(role)) + len(ids)
            first_kept += 1
        joined = self._join_turns(system + prompt[first_kept:])
        if len(joined) <= max_tokens:
            return joined

        exchange = prompt[exchange_start:]
        system_ids: list[int] = []
        if system:
            role, ids = system[0]
            header = self._get_header(role, is_first=True)
            if len(self._join_turns(exchange)) <= max_tokens:
                system_budget = max_tokens - len(self._join_turns(exchange, is_start=False))
            else:
                # The exchange is cut in any case, so the system message keeps a small share.
                system_budget = max_tokens // 8
            if system_budget > len(header):
                system_ids = header + _cut_middle(ids, system_budget - len(header))

        budget = max_tokens - len(system_ids)
        user_ids = self._join_turns(exchange[:1], is_start=not system_ids)
        following_ids = self._join_turns(exchange[1:], is_start=False)
        user_ids = _cut_middle(user_ids, max(budget // 2, budget - len(following_ids)))
        return system_ids + user_ids + _cut_middle(following_ids, budget - len(user_ids))


def _cut_middle(ids: list[int], max_count: int) -> list[int]:
    """Keep the first and last tokens of `ids`, at most `max_count` in all."""
    if len(ids) <= max_count:
        return ids
    head_count = max_count // 2
    tail_start = len(ids) - (max_count - head_count)
    return ids[:head_count] + ids[tail_start:]
