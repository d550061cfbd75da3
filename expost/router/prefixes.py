"""The positions at which a growing candidate is scored.

They depend on its text alone: not on timing, the server's chunks or a tokenizer. So a live request
and a simulation on the finished text check the same prefixes, and a certificate covers both.
"""

import regex

# A word, or up to 16 characters of a longer one. In scripts without spaces, one character.
WORD = regex.compile(
    r"\s*(?:[\p{Han}\p{Hiragana}\p{Katakana}]|[^\s\p{Han}\p{Hiragana}\p{Katakana}]{1,16})"
)
# The words between two checks: one per INTERVAL_GROWTH words so far, within these bounds.
MIN_INTERVAL, MAX_INTERVAL, INTERVAL_GROWTH = 3, 24, 16


class PrefixCursor:
    """Finds the prefixes of one text as it grows, in time proportional to the new text."""

    def __init__(self) -> None:
        self._position = self._word_count = 0
        self._next_check = MIN_INTERVAL

    def advance(self, text: str) -> list[str]:
        """Return the prefixes that are due in `text`, and were not returned before."""
        # A chunk can end inside a multi-byte character, which decodes as U+FFFD for now.
        end = len(text.rstrip("\ufffd"))
        prefixes = []
        # A word is complete once another character follows it.
        while (match := WORD.match(text, self._position, end)) and match.end() < end:
            self._position = match.end()
            self._word_count += 1
            if self._word_count == self._next_check:
                prefixes.append(text[: self._position])
                interval = self._word_count // INTERVAL_GROWTH
                self._next_check += min(max(interval, MIN_INTERVAL), MAX_INTERVAL)
        return prefixes
