"""The built-in task: made-up records, one request about them, and gold labels made by rules."""

import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Task = Literal["question", "summary"]
Record = dict[str, str]

POOL = Path(__file__).with_name("demo_pool.jsonl.gz")
CRITERIA = ("correct", "concise", "detailed")
MAX_TOKENS: dict[Task, int] = {"question": 32, "summary": 96}
TEMPERATURE = 0.8
RECORDS_PER_PROMPT = 3
CONCISE_WORDS: dict[Task, int] = {"question": 7, "summary": 35}
MAX_NEW_WORDS = 3


def _list_numbers(low: int, high: int) -> list[str]:
    return [str(number) for number in range(low, high + 1)]


VALUES = {
    "item": "lamp chair kettle mirror rug clock desk sofa vase guitar helmet printer".split(),
    "name": "Anna Boris Clara David Elena Felix Grace Hugo Iris Jonas Karen Leo".split(),
    "pet": "dog cat rabbit parrot horse goat turtle hamster".split(),
    "club": "chess tennis drama cooking poetry rowing dance film".split(),
    "city": "Cork Oslo Lima Paris Tokyo Cairo Madrid Dublin Berlin Vienna Boston Sydney".split(),
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split(),
    "job": "baker nurse pilot teacher farmer dentist lawyer painter plumber driver".split(),
    "colour": "black white brown grey yellow orange red green".split(),
    "price": _list_numbers(11, 99),
    "age": _list_numbers(21, 69),
    "weight": _list_numbers(4, 40),
    "room": _list_numbers(11, 60),
}


@dataclass(frozen=True)
class RecordType:
    """The sentence and question templates of one record type. The first field is the subject."""

    sentence: str
    questions: dict[str, str]

    @property
    def fields(self) -> list[str]:
        """The names of the values in `sentence`."""
        return re.findall(r"{(\w+)}", self.sentence)


RECORD_TYPES = (
    RecordType(
        "The {item} costs ${price} and arrives in {city} on {day}.",
        {
            "price": "How much does the {item} cost?",
            "city": "In which city does the {item} arrive?",
            "day": "On which day does the {item} arrive?",
            "item": "Which item arrives in {city}?",
        },
    ),
    RecordType(
        "{name} is {age} years old and works as a {job} in {city}.",
        {
            "age": "How old is {name}?",
            "job": "What is the job of {name}?",
            "city": "In which city does {name} work?",
            "name": "Who works as a {job}?",
        },
    ),
    RecordType(
        "The {pet} is {colour}, weighs {weight} pounds and belongs to {name}.",
        {
            "colour": "What colour is the {pet}?",
            "weight": "How much does the {pet} weigh?",
            "name": "Who owns the {pet}?",
            "pet": "Which animal belongs to {name}?",
        },
    ),
    RecordType(
        "The {club} club meets on {day} in room {room} and is led by {name}.",
        {
            "day": "On which day does the {club} club meet?",
            "room": "In which room does the {club} club meet?",
            "name": "Who leads the {club} club?",
            "club": "Which club meets on {day}?",
        },
    ),
)
QUESTION_HEADER = "Answer from the text.\n\n"
SUMMARY_REQUEST = "Summarize these facts in one paragraph."

HEDGE_WORDS = set(
    "not no never cannot t maybe perhaps probably possibly might may could or likely unknown "
    "unclear sorry approximately around either if assuming unfortunately".split()
)
COMMON_WORDS = set(
    "a an the is are was be it its he she his her they their s of to in on at for as by with and "
    "that which who this has have will answer dollars cost costs price arrive arrives city day "
    "item work works job age year color colour weigh weighs weight own owns owner owned animal "
    "lead leads leader meet meets meeting based according given provided information".split()
)


def make_prompts(count: int, seed: int, task: Task = "question") -> list[str]:
    """Generate `count` prompts for `task`. The result depends only on the arguments."""
    rng = random.Random(f"{task}-{seed}")
    return [_make_prompt(rng, task) for _ in range(count)]


def _make_prompt(rng: random.Random, task: Task) -> str:
    record_type = rng.choice(RECORD_TYPES)
    columns = [rng.sample(VALUES[field], RECORDS_PER_PROMPT) for field in record_type.fields]
    records = [
        dict(zip(record_type.fields, row, strict=True)) for row in zip(*columns, strict=True)
    ]
    facts = "\n".join(record_type.sentence.format(**record) for record in records)
    if task == "summary":
        return f"{facts}\n\n{SUMMARY_REQUEST}"
    question = record_type.questions[rng.choice(record_type.fields)].format(**rng.choice(records))
    return f"{QUESTION_HEADER}{facts}\n\n{question}"


def gold(prompt: str, completion: str, finished: bool = True) -> dict[str, bool]:
    """Label a candidate by rules that are independent of any scorer.

    Args:
        prompt: A prompt from `make_prompts`.
        completion: The candidate's text.
        finished: False if generation stopped at the token limit.

    Returns:
        A label for each of `CRITERIA`.

    Raises:
        ValueError: If `prompt` is not a prompt of the demo task.
    """
    record_type, records = _parse_records(prompt)
    words = _split_words(completion)
    vocabulary = {value.lower() for field in record_type.fields for value in VALUES[field]}
    values = [word for word in words if word in vocabulary or word[0].isdigit()]
    task: Task = "summary" if prompt.endswith(SUMMARY_REQUEST) else "question"
    if task == "summary":
        correct, detailed = _label_summary(records, values)
    else:
        correct, detailed = _label_answer(prompt, record_type, records, words, values)
    return {
        "correct": correct and finished and "?" not in completion and HEDGE_WORDS.isdisjoint(words),
        "concise": finished and 0 < len(words) <= CONCISE_WORDS[task],
        "detailed": detailed,
    }


def _parse_records(prompt: str) -> tuple[RecordType, list[Record]]:
    for record_type in RECORD_TYPES:
        pattern = re.sub(r"\\{(\w+)\\}", r"(?P<\1>\\w+)", re.escape(record_type.sentence))
        if records := [match.groupdict() for match in re.finditer(pattern, prompt)]:
            return record_type, records
    raise ValueError(f"not a prompt of the demo task: {prompt!r}")


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d]+|\d+(?:[.,]\d+)*", text.lower().replace(".00", ""))


def _label_answer(
    prompt: str, record_type: RecordType, records: list[Record], words: list[str], values: list[str]
) -> tuple[bool, bool]:
    """Return `(correct, detailed)` for the answer to a question.

    A correct answer has the requested value, no value of another record, and at most
    `MAX_NEW_WORDS` words that are in neither the prompt nor `COMMON_WORDS`.
    """
    record, requested_field = next(
        (record, field)
        for record in records
        for field, question in record_type.questions.items()
        if prompt.endswith(question.format(**record))
    )
    true_values = {value.lower() for value in record.values()}
    new_words = set(words) - set(_split_words(prompt)) - COMMON_WORDS
    correct = (
        record[requested_field].lower() in values
        and true_values.issuperset(values)
        and len(new_words) <= MAX_NEW_WORDS
    )
    return correct, len(true_values.intersection(values)) > 2


def _label_summary(records: list[Record], values: list[str]) -> tuple[bool, bool]:
    """Return `(correct, detailed)` for a summary.

    A correct summary states a value for every subject, and each value follows its own subject.
    """
    lowercase_records = [[value.lower() for value in record.values()] for record in records]
    true_values = {subject: set(rest) for subject, *rest in lowercase_records}
    stated_values: dict[str, set[str]] = {subject: set() for subject in true_values}
    values_without_subject: set[str] = set()
    current_values = values_without_subject
    for value in values:
        if value in stated_values:
            current_values = stated_values[value]
        else:
            current_values.add(value)
    correct = not values_without_subject and all(
        stated and stated <= true_values[subject] for subject, stated in stated_values.items()
    )
    return correct, stated_values == true_values
