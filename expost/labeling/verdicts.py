"""Read a label from a judge's reply."""

import math
import re

from expost.data.messages import as_messages, get_content_text
from expost.generator import Candidate

LABEL_DIGITS = 4
# Longer lines are not verdicts. The limit also bounds the time that the patterns take.
MAX_VERDICT_CHARS = 200
REASONING_START = re.compile(r"<think(ing)?>|\[THINK\]")
REASONING_END = re.compile(r"</think(?:ing)?>|\[/THINK\]")
PREFIX = (
    r"\W*(?:(?:so|therefore|thus)\W+)?(?:(?:the|my) )?(?:final )?(?:answer|verdict)\W+(?:is\W+)?"
)
# "No doubt" and "yes and no" are not verdicts.
OPENING_VERDICT = re.compile(
    rf"(?:{PREFIX}|\W*)(yes|no)\b(?!\W*(?:/|and|or)\W*(?:yes|no)\b)(?!-\w)"
    r"(?:(?<=yes)|(?! +\w)|(?= +(?:it|the|this|because)\b))",
    re.IGNORECASE,
)
CLOSING_VERDICT = re.compile(rf"(?:{PREFIX}|(?:so|therefore|thus)?\W*)(yes|no)\W*", re.IGNORECASE)


def parse_verdict(reply: Candidate) -> float | None:
    """Return the probability of yes, or None if `reply` holds no clear verdict.

    The verdict opens the reply, after any reasoning, or is its whole last sentence. Without
    `top_logprobs` for its token, the result is 1 or 0.
    """
    text = REASONING_END.split(get_content_text(as_messages(reply.completion)[-1]))[-1].strip()
    if REASONING_START.search(text):
        return None
    matches = [OPENING_VERDICT.match(text, 0, MAX_VERDICT_CHARS)]
    if reply.finish_reason == "stop":
        tail_start = max(0, len(text) - MAX_VERDICT_CHARS)
        boundaries = re.compile(r"^|\n|[.!] ").finditer(text, tail_start)
        matches += [CLOSING_VERDICT.fullmatch(text, boundary.end()) for boundary in boundaries]
    verdicts = [match for match in matches if match]
    if len({match[1].lower() for match in verdicts}) != 1:
        return None
    word = verdicts[0][1].lower()
    words_from_verdict = re.findall(r"\w+", text[verdicts[0].start(1) :].lower())
    probability = _compute_yes_probability(reply, word, words_from_verdict.count(word))
    return float(word == "yes") if probability is None else round(probability, LABEL_DIGITS)


def _compute_yes_probability(reply: Candidate, word: str, occurrence: int) -> float | None:
    """Return p(yes) / (p(yes) + p(no)) at the `occurrence`-th last token that is `word`.

    Counting from the end skips the tokens of reasoning, which some servers include.
    """
    tokens = [token for token in reply.top_logprobs if _normalize_token(token.token) == word]
    if len(tokens) < occurrence:
        return None
    mass = {"yes": 0.0, "no": 0.0}
    for text, logprob in tokens[-occurrence].alternatives.items():
        if (alternative := _normalize_token(text)) in mass:
            mass[alternative] += math.exp(min(logprob, 0))
    return mass["yes"] / sum(mass.values()) if mass[word] > 0 else None


def _normalize_token(token: str) -> str:
    # Some servers leave in the tokenizer's marker for a leading space.
    return re.sub(r"[\W_Ġ]", "", token).lower()
