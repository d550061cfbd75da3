"""The ways in which people write which of two answers won."""

import re
from functools import lru_cache
from typing import Any

from expost.data.labels import get_votes, normalize_value, parse_label
from expost.data.schema import Fields
from expost.errors import InputError

SIDE_WORDS = {"a": "a", "first": "a", "left": "a", "b": "b", "second": "b", "right": "b"}
FILLER_WORDS = set(
    "the model response completion answer output assistant option summary conversation reply is "
    "was better best wins win won prefer preferred slightly somewhat much clearly significantly "
    "strongly marginally negligibly".split()
)
TIE = re.compile(
    r"(tied?|draw|equal(ly)?|(about )?(the )?same|both( are)?( equally)?|neither( is)?)"
    r"( both ?bad| good| bad)?|both ?bad|no preference"
)
COMPARISON = re.compile(r"(.+?)(>+|<+|=+|better than)(.+)")


def read_winners(fields: Fields) -> list[str]:
    """Return "a", "b" or "tie" for each vote on the record. An unjudged record has none.

    Raises:
        InputError: If a vote is invalid or ambiguous.
    """
    is_tie = parse_label(fields.get("tie"), "tie") == 1
    if "winner" in fields and not _has_flag_option(fields):
        winners = [_read_vote(vote, fields) for vote in get_votes(fields.get("winner"))]
        return ["tie"] * max(1, len(winners)) if is_tie else winners
    a_wins, b_wins = (parse_label(fields.get(name), name) for name in ("a_wins", "b_wins"))
    if is_tie:
        return ["tie"]
    if a_wins is None and b_wins is None:
        return []
    if a_wins is None or b_wins is None:
        a_wins = 1 - (b_wins or 0) if a_wins is None else a_wins
        b_wins = 1 - a_wins
    if a_wins == b_wins == 0 and "tie" in fields:
        return []
    return ["tie" if a_wins == b_wins else "a" if a_wins > b_wins else "b"]


def _has_flag_option(fields: Fields) -> bool:
    origin = fields.get_column("winner").origin
    return any(
        name in fields and fields.get_column(name).origin > origin for name in ("a_wins", "b_wins")
    )


def _read_vote(vote: Any, fields: Fields) -> str:
    text = normalize_value(vote)
    if winner := _parse_winner(text, fields.schema.side_suffixes):
        return winner
    # The winner may be named by its column or by its model.
    matches = []
    for side in "ab":
        identifiers = [fields.get_column(side).source, fields.get_extras(side).get("model")]
        if text in map(normalize_value, filter(None, identifiers)):
            matches.append(side)
    if len(matches) == 1:
        return matches[0]
    raise InputError(
        f"the winner must be a, b or tie, not {vote!r:.40}. Correct it, or give the values that "
        f"mean a, b and tie, as in --column 'winner={fields.get_column('winner').source}:0/1/2'"
    )


@lru_cache(maxsize=1024)
def _parse_winner(text: str, suffixes: tuple[str, str]) -> str | None:
    """Parse "a", "B is much better", "A>B" or a column's number. Return None for other text."""
    if re.search(r"(?<![a-z])-\d", text):
        return None
    if comparison := COMPARISON.fullmatch(text):
        left, right = (_parse_winner(comparison[group], suffixes) for group in (1, 3))
        if {left, right} != {"a", "b"}:
            return None
        return "tie" if "=" in comparison[2] else right if "<" in comparison[2] else left
    words = re.findall(r"[^\W\d_]+|\d+", text)
    if TIE.fullmatch(" ".join(words)):
        return "tie"
    remaining = [word for word in words if word not in FILLER_WORDS]
    sides = SIDE_WORDS | dict(zip(suffixes, "ab", strict=True))
    return sides.get(remaining[0]) if len(remaining) == 1 else None
