"""The inputs and outputs of the selection state."""

from dataclasses import dataclass
from enum import IntEnum

from expost.stats.arrays import Bools, Floats, Ints

# The answer id of a candidate from which `agreement` extracted nothing.
NO_ANSWER = -1


class Stop(IntEnum):
    """Why drawing stopped. The decision log stores the names, in lower case."""

    NOT_YET = 0
    MAX_SAMPLES = 1
    GOOD_ENOUGH = 2
    NOT_WORTH_IT = 3
    MAX_TOKENS = 4
    NO_MORE = 5
    GREEDY = 6
    DEADLINE = 7
    FAULT = 8
    RELEASED = 9
    FALLBACK = 10


# A certificate describes requests that stopped by the policy's own rule.
UNPLANNED_STOPS = (Stop.GREEDY, Stop.DEADLINE, Stop.FAULT)


@dataclass(slots=True)
class Observation:
    """One more candidate for each of some prompts. `Pool` describes most fields.

    Attributes:
        repeated: Whether an earlier candidate of the prompt had the same text.
        partial: Whether `scores` and `tokens` are those of a prefix.
    """

    scores: Floats
    allowed: Bools
    tokens: Floats
    cut_off: Bools | bool = False
    uncertifiable: Bools | bool = False
    greedy: Bools | bool = False
    repeated: Bools | bool = False
    partial: Bools | bool = False
    answer_ids: Ints | int = NO_ANSWER


@dataclass
class Outcomes:
    """One entry per prompt. Where no candidate is eligible, `choice` is the best of the rest.

    Attributes:
        samples, tokens: Those of both generators. The fallback's candidate is the last.
        primary_tokens: The tokens without the fallback generator's.
        fallback_failed: Whether the fallback generator was worth its price, but gave no candidate.
        clarity: Under `clarify`, the probability that the request is clear.
    """

    action: Ints
    choice: Ints
    probability: Floats
    show_from: Floats
    eligible: Bools
    uncertifiable: Bools
    out_of_scope: Bools
    released: Bools
    release_probability: Floats
    samples: Ints
    tokens: Floats
    stop: Ints
    primary_tokens: Floats
    used_fallback: Bools
    fallback_failed: Bools
    clarity: Floats

    @property
    def chose_fallback(self) -> Bools:
        """Whether each prompt's choice is the fallback generator's candidate."""
        return self.used_fallback & (self.choice == self.samples - 1)
