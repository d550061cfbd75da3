"""Turn the fields of one record into rows, pairs or a bare prompt."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from expost.data import names
from expost.data.cells import decode_messages, decode_structure, is_blank, is_message, is_missing
from expost.data.columns import normalize_name, resolve_path
from expost.data.conversation import (
    interleave_turns,
    parse_text,
    parse_transcript,
    select_turn,
    split_shared_start,
)
from expost.data.labels import parse_label, parse_number
from expost.data.messages import Text, as_messages, get_turns
from expost.data.prompts import PromptBuilder
from expost.data.provenance import parse_label_source
from expost.data.records import Entry, Pair, Row
from expost.data.schema import Column, Fields
from expost.data.winners import read_winners
from expost.errors import InputError

MAX_ANSWERS = 100
ANSWER_LISTS = "lists of answers"
ANSWER_TEXT_NAMES = (*names.FIELD_NAMES["completion"], "text", "content", "generation")


@dataclass(slots=True)
class Answer:
    """One of a record's several answers, with the cells that are about it alone."""

    text: Text
    extras: dict[str, Any] = field(default_factory=dict)


def decode_fields(fields: Fields, encoded: Sequence[str]) -> None:
    """Decode the JSON text of the fields `encoded`, in place.

    If `prompt`, `a` and `b` are lists with one text per turn, `a` and `b` become conversations.
    """
    values = fields.values = list(fields.values)
    indices = {name: fields.schema.fields[name][0] for name in encoded if name in fields}
    for index in indices.values():
        values[index] = decode_messages(values[index])
    if not indices.keys() >= {"prompt", "a", "b"}:
        return
    turns = {name: decode_structure(values[index]) for name, index in indices.items()}
    if all(isinstance(texts, list) and not any(map(is_message, texts)) for texts in turns.values()):
        for side in "ab":
            values[indices[side]] = interleave_turns(turns["prompt"], turns[side])
        values[indices["prompt"]] = None


class RecordParser:
    """Parses one flat record.

    Args:
        fields: The record's values.
        make_entry: Builds an entry from an item and keyword arguments of `Entry`.
        criterion_paths: The columns that `--criteria` names, which may lie inside listed answers.
    """

    def __init__(
        self, fields: Fields, make_entry: Callable[..., Entry], criterion_paths: Sequence[str]
    ):
        self._fields = fields
        self._make_entry = make_entry
        self._criterion_paths = criterion_paths
        self._prompt = PromptBuilder(fields)

    def parse(self) -> tuple[str, list[Entry]]:
        """Return the name of the record's shape, and its entries.

        Raises:
            InputError: If a value is invalid, or a required field is absent.
        """
        fields = self._fields
        if not (is_blank(fields.peek("a")) and is_blank(fields.peek("b"))):
            return "side by side", self._parse_side_by_side()
        if not (is_blank(fields.peek("chosen")) and is_blank(fields.peek("rejected"))):
            return "pairs", self._parse_pairs()
        self._prompt.require_base()
        completion: Text | None
        if fields.peek("completion") is not None:
            completion = self._parse_answer(fields.get("completion"), "completion")
            self._prompt.exclude_answers([completion])
            completion = self._prompt.strip_prompt(completion)
        elif answers := self._read_answer_list():
            self._prompt.exclude_answers([answer.text for answer in answers])
            return ANSWER_LISTS, self._compare_answers(self._build_prompt(), answers)
        else:
            completion = self._prompt.split_final_answer()
            self._prompt.exclude_answers([])
        if completion is None:
            return "prompts", [self._make_entry(self._build_prompt())]
        row = Row(
            self._build_prompt(),
            completion,
            tokens=_parse_token_count(fields.get("tokens")),
            finish_reason=_parse_keyword(fields.get("finish_reason")),
            generator=str(fields.get("generator") or "") or None,
            greedy=parse_label(fields.get("greedy"), "greedy") == 1,
            **self._read_provenance(),
        )
        return "rows", [self._make_entry(row)]

    def _read_provenance(self) -> dict[str, Any]:
        """Return `selected_by` and `label_source`, as keyword arguments of a row or a pair."""
        selected_by = _parse_keyword(self._fields.get("selected_by"))
        return {
            "selected_by": selected_by and normalize_name(selected_by),
            "label_source": parse_label_source(self._fields.get("label_source")),
        }

    def _build_prompt(self) -> Text:
        return self._prompt.build(self._prompt.require_base())

    def _parse_answer(self, value: Any, field_name: str) -> Text:
        text = parse_text(value, field_name)
        if self._prompt.is_transcript and isinstance(text, str):
            return text.removeprefix(" ")
        return text

    def _parse_side_by_side(self) -> list[Entry]:
        fields = self._fields
        first, second = (self._parse_answer(fields.get(side), f"answer {side}") for side in "ab")
        if isinstance(first, list) and "turn" in fields:
            turn = int(parse_number(fields.get("turn")) or 0)
            first, second = select_turn(first, turn), select_turn(second, turn)
        prompt, first, second = self._separate_prompt(first, second)
        a, b = Answer(first, fields.get_extras("a")), Answer(second, fields.get_extras("b"))
        winners = read_winners(fields)
        if not winners:
            return self._compare_answers(prompt, [a, b], "winner" not in fields)
        entries = []
        for winner in winners:
            chosen, rejected = (b, a) if winner == "b" else (a, b)
            entries.append(
                self._make_pair(prompt, chosen, rejected, winner == "tie", winner != "b")
            )
        return entries

    def _parse_pairs(self) -> list[Entry]:
        fields = self._fields
        chosen_value = fields.get("chosen")
        if chosen_value is None:
            chosen_value = fields.get("completion")
        if chosen_value is None:
            chosen_value = self._prompt.split_final_answer()
        chosen_texts = self._parse_alternatives(chosen_value, "chosen")
        rejected_texts = self._parse_alternatives(fields.get("rejected"), "rejected")
        is_tie = parse_label(fields.get("tie"), "tie") == 1
        chosen_first = parse_label(fields.get("chosen_first"), "chosen_first")
        is_chosen_first = None if chosen_first is None else chosen_first == 1
        entries = []
        for texts in itertools.product(chosen_texts, rejected_texts):
            prompt, chosen_text, rejected_text = self._separate_prompt(*texts)
            chosen = Answer(chosen_text, fields.get_extras("chosen"))
            rejected = Answer(rejected_text, fields.get_extras("rejected"))
            entries.append(self._make_pair(prompt, chosen, rejected, is_tie, is_chosen_first))
        return entries

    def _parse_alternatives(self, value: Any, field_name: str) -> list[Text]:
        if isinstance(value, list) and value and all(isinstance(text, str) for text in value):
            _check_answer_count(len(value))
            return [self._parse_answer(text, field_name) for text in value]
        return [self._parse_answer(value, field_name)]

    def _separate_prompt(self, first: Text, second: Text) -> tuple[Text, Text, Text]:
        """Return `(prompt, first answer, second answer)`. The answers may hold the prompt."""
        builder = self._prompt
        builder.exclude_answers([first, second])
        first_turns, second_turns = parse_transcript(first), parse_transcript(second)
        if builder.base is None or (_repeats_prompt(first_turns) and _repeats_prompt(second_turns)):
            shared, first_answer, second_answer = split_shared_start(first_turns, second_turns)
            if isinstance(shared, str):
                self._check_for_unmapped_prompt()
            if shared:
                if isinstance(shared, list):
                    shared = self._merge_with_base(shared, second_turns)
                return builder.build(shared), first_answer, second_answer
            if builder.base is None:
                raise InputError(
                    "the pair has no prompt, and its answers share no start. "
                    "Name the prompt with --column prompt=NAME"
                )
        return self._build_prompt(), builder.strip_prompt(first), builder.strip_prompt(second)

    def _merge_with_base(self, shared: list[Any], second: Text) -> Text:
        """Return the prompt that the answers hold, or the prompt column if that has more turns."""
        shared_turns = get_turns(shared)
        if get_turns(second)[: len(shared)] != shared_turns:
            note = "pairs differ in earlier answers too. Their prompt has those of the first side"
            self._fields.usage.notes[note] += 1
        base = self._prompt.base
        if base and get_turns(base)[-len(shared) :] == shared_turns:
            return as_messages(base)
        return shared

    def _check_for_unmapped_prompt(self) -> None:
        """Refuse to take the answers' first words as the prompt if a column may be the prompt."""
        schema = self._fields.schema
        for name, value in self._fields.get_extras().items():
            is_sentence = isinstance(value, str) and re.search(r"\w \w|[^\x00-\x7f]{4}", value)
            if is_sentence and not (
                names.BOOKKEEPING.search(name) or names.COMMENTARY.search(name)
            ):
                source = schema.columns[schema.extras[name]].source
                raise InputError(
                    f"the pair has no prompt column, and {source!r} is probably the prompt. Pass "
                    f"--column prompt={source}, or --column ignore={source} if the prompt is the "
                    "shared start of the answers"
                )

    def _read_answer_list(self) -> list[Answer]:
        fields = self._fields
        values = decode_structure(fields.peek("answers"))
        if not isinstance(values, list):
            return []
        fields.get("answers")
        answers = [self._parse_listed_answer(value) for value in values]
        # A list of the same length in another column has one value per answer.
        for name, cell in fields.get_extras().items():
            cell = decode_structure(cell)
            is_parallel = isinstance(cell, list) and len(cell) == len(answers)
            if is_parallel and name != fields.get_column("answers").name:
                for answer, value in zip(answers, cell, strict=True):
                    answer.extras["score" if name == "scores" else name] = value
        return answers

    def _parse_listed_answer(self, value: Any) -> Answer:
        if not isinstance(value, dict):
            return Answer(self._parse_answer(value, "answer"))
        value = dict(value)
        for path in self._criterion_paths:
            resolve_path(value, path)
        extras = {normalize_name(key): cell for key, cell in value.items()}
        text_name = next((name for name in ANSWER_TEXT_NAMES if name in extras), None)
        source = self._fields.get_column("answers").source
        if text_name is None:
            raise InputError(
                f"an answer in {source!r} has no text among its keys {', '.join(extras)}. Select "
                f"it with --column answers={source}.KEY, or pass --column ignore={source}"
            )
        text = self._parse_answer(extras.pop(text_name), "answer")
        for key in ("role", "replies"):
            extras.pop(key, None)
        for name in extras:
            self._fields.usage.add_extra(Column(name, f"{source}.{name}"))
        return Answer(text, extras)

    def _compare_answers(
        self, prompt: Text, answers: list[Answer], use_ratings: bool = True
    ) -> list[Entry]:
        """Pair the answers that have a rank or a rating. The others become unjudged rows."""
        utilities = self._read_utilities(answers) if use_ratings else {}
        if len(utilities) < 2:
            utilities = {}
        _check_answer_count(len(utilities))
        entries = []
        for first, second in itertools.combinations(utilities, 2):
            is_tie = utilities[first] == utilities[second]
            is_swapped = utilities[first] < utilities[second]
            chosen, rejected = (second, first) if is_swapped else (first, second)
            entries.append(self._make_pair(prompt, answers[chosen], answers[rejected], is_tie))
        for index, answer in enumerate(answers):
            if index not in utilities:
                row = Row(prompt, answer.text, **self._read_provenance())
                entry = self._make_entry(row, is_unjudged=True)
                entry.extras = answer.extras
                entries.append(entry)
        return entries

    def _read_utilities(self, answers: list[Answer]) -> dict[int, float]:
        """Return the rating, or the negated rank, of each answer that has one, by index."""
        fields = self._fields
        candidates = [
            (name, sign)
            for field_name, sign in (("rank", -1), ("rating", 1))
            for name in names.FIELD_NAMES[field_name]
        ]
        mapped_names = {column.name for column in fields.schema.columns if column.origin}
        candidates.sort(key=lambda candidate: candidate[0] not in mapped_names)
        for name, sign in candidates:
            utilities = {}
            for index, answer in enumerate(answers):
                if is_missing(value := answer.extras.get(name)):
                    continue
                if (number := parse_number(value)) is None:
                    raise InputError(f"an answer's {name} is {value!r:.40}, which is not a number")
                utilities[index] = sign * number
            if utilities:
                fields.usage.use_extra(name)
                return utilities
        return {}

    def _make_pair(
        self,
        prompt: Text,
        chosen: Answer,
        rejected: Answer,
        is_tie: bool,
        chosen_first: bool | None = None,
    ) -> Entry:
        criterion = str(self._fields.get("criterion") or "") or None
        is_tie = is_tie or chosen.text == rejected.text
        provenance = self._read_provenance()
        pair = Pair(
            prompt, chosen.text, rejected.text, is_tie, criterion, chosen_first, **provenance
        )
        return self._make_entry(pair, side_extras=(chosen.extras, rejected.extras))


def _repeats_prompt(answer: Text) -> bool:
    return isinstance(answer, list) and answer[0]["role"] != "assistant"


def _check_answer_count(count: int) -> None:
    if count > MAX_ANSWERS:
        raise InputError(f"{count:,} answers to compare are over the limit of {MAX_ANSWERS}")


def _parse_keyword(value: Any) -> str | None:
    """Return a cell's text in lower case, or None if the cell is empty."""
    if is_missing(value):
        return None
    return str(value or "").strip().lower() or None


def _parse_token_count(value: Any) -> int | None:
    if is_missing(value) or isinstance(value, list):
        return None
    if not re.fullmatch(r"\d{1,9}(\.0*)?", str(value).strip()):
        raise InputError(f"tokens must be a whole number, not {value!r:.40}")
    return int(float(value))
