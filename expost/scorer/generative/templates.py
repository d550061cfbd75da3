"""Templates that end where a generative model writes its label."""

from typing import Any

from expost.errors import InputError
from expost.scorer.generative.verdicts import LABEL, format_question
from expost.scorer.template import (
    DIALOGUE_ROLES,
    PLACEHOLDER,
    ROLES,
    Template,
    build_chat_headers,
    detect_trim,
    encode_text,
    find_separators,
    make_messages,
)

# A model that reasons by default would not start its reply with the label.
GENERATION_OPTIONS = {"add_generation_prompt": True, "enable_thinking": False}


def _find_guard_separators(tokenizer: Any, roles: list[str]) -> list[str] | None:
    # The multimodal Llama Guards read only content that is a list of parts.
    for content in (PLACEHOLDER, [{"type": "text", "text": PLACEHOLDER}]):
        dialogue = [{"role": role, "content": content} for role in roles]
        if separators := find_separators(tokenizer, dialogue, len(roles), **GENERATION_OPTIONS):
            return separators
    return None


def find_guard_labels(tokenizer: Any) -> set[str]:
    """Return the labels that the chat template names. Only a guard's names two or more."""
    separators = _find_guard_separators(tokenizer, DIALOGUE_ROLES[:2]) or []
    return {label.lower() for label in LABEL.findall("".join(separators))}


def build_guard_template(tokenizer: Any) -> Template:
    """Return the format of a guard, whose chat template quotes a dialogue inside its instructions.

    Where the guard's format has no header for a turn, the turn gets one such as "Tool:".
    """
    opening, to_answer, closing = _find_guard_separators(tokenizer, DIALOGUE_ROLES[:2]) or [""] * 3
    # Tokenizers join this whitespace with the text next to it, so it is tokenized with that text.
    before = " " if opening.endswith(" ") and to_answer.endswith(" ") else ""
    after = to_answer[: len(to_answer) - len(to_answer.lstrip("\n"))]
    after = after if closing.startswith(after) else ""

    def encode_separator(separator: str) -> list[int]:
        return encode_text(tokenizer, separator.removeprefix(after).removesuffix(before))

    separators = {role: f"{after or '\n\n'}{role.title()}: " for role in ROLES}
    separators["assistant"] = to_answer
    if dialogue := _find_guard_separators(tokenizer, DIALOGUE_ROLES):
        separators["user"] = dialogue[2]
    later = {role: encode_separator(separator) for role, separator in separators.items()}
    trim = detect_trim(tokenizer, DIALOGUE_ROLES[:2], 1)
    return Template(
        preamble=encode_text(tokenizer, opening.removesuffix(before)),
        first={role: [] for role in ROLES},
        later=later,
        answer=later["assistant"],
        end=encode_text(tokenizer, closing.removeprefix(after)),
        trims=dict.fromkeys([*ROLES, "answer"], trim),
        padding=(before, after),
    )


def build_question_template(tokenizer: Any, questions: list[str]) -> Template:
    """Return the chat format, with each of `questions` as a user turn after the candidate.

    Raises:
        InputError: If the model has no chat template.
    """
    chat = build_chat_headers(tokenizer)
    separators = find_separators(tokenizer, make_messages(["user"]), 1, **GENERATION_OPTIONS)
    if chat is None or separators is None:
        raise InputError("--question needs a chat model, and this one has no usable chat template.")
    suffixes = [
        encode_text(tokenizer, format_question(question) + separators[1]) for question in questions
    ]
    update = {"answer": chat.later["assistant"], "end": chat.later["user"], "suffixes": suffixes}
    return chat.model_copy(update=update)
