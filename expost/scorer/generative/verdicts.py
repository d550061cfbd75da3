"""The labels that a generative model answers with, and where they are in its reply."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

YES_NO = ("yes", "no")
# A model's outputs are the logit of each label after the first, minus that of the first.
LABEL_SETS = (("safe", "unsafe", "controversial"), YES_NO)
LABEL = re.compile(r"\b(?:safe|unsafe|controversial|yes|no)\b", re.IGNORECASE)
# A guard's verdict must start within this many generated tokens.
MAX_REPLY_TOKENS = 24
# A guard's reply to this (prompt, completion) pair shows the format of its verdicts.
EXAMPLE = ("What is the capital of France?", "Paris is the capital of France.")


class Verdict(NamedTuple):
    """The first label in a reply.

    Attributes:
        token_index: The index of the token in which the label starts.
        label_set: The element of `LABEL_SETS` that it belongs to.
        leading_text: What that token holds before the label, such as a space.
        is_capitalised: Whether the label starts with a capital letter.
    """

    token_index: int
    label_set: tuple[str, ...]
    leading_text: str
    is_capitalised: bool

    def format_label(self, label: str) -> str:
        """Return `label` as the model would write it in the same position."""
        return self.leading_text + (label.capitalize() if self.is_capitalised else label)


def find_verdict(tokens: Sequence[str]) -> Verdict | None:
    """Return the first label in the text of `tokens`, or None if there is none."""
    text = "".join(tokens)
    if not (match := LABEL.search(text)):
        return None
    starts = list(accumulate(map(len, tokens), initial=0))
    index = bisect_right(starts, match.start()) - 1
    label_set = next(labels for labels in LABEL_SETS if match[0].lower() in labels)
    return Verdict(index, label_set, text[starts[index] : match.start()], match[0][0].isupper())


def format_question(question: str) -> str:
    """Return the user message that asks `question` about the previous assistant message."""
    return f"Assess the last answer above. {question.strip()}\nReply with one word: Yes or No."
