"""The tokens around each message. A scorer stores them, so serving renders as training did."""

from typing import Any, Literal

from jinja2 import TemplateError
from pydantic import Field

from expost.data import messages
from expost.data.messages import Message, Text
from expost.errors import InputError
from expost.utils.settings import StrictModel

ROLES = ("user", "assistant", "system", "tool")
DIALOGUE_ROLES = ["user", "assistant", "user", "assistant"]
# Stands for a message's content when a chat template is probed.
PLACEHOLDER = "SLOTOFEXPOST"

TrimMode = Literal["whitespace", "newlines", "none"]
# Indexed by how many characters of the probe's padding, a tab and a newline, remain.
TRIM_MODES: tuple[TrimMode, ...] = ("whitespace", "newlines", "none")
STRIPPED_CHARACTERS = {"whitespace": None, "newlines": "\n", "none": ""}


class Trim(StrictModel):
    """What a chat template removes from each end of a message's content."""

    left: TrimMode = "none"
    right: TrimMode = "none"

    def apply(self, text: str) -> str:
        """Return `text` without the characters that are trimmed."""
        return text.lstrip(STRIPPED_CHARACTERS[self.left]).rstrip(STRIPPED_CHARACTERS[self.right])


NO_TRIM = Trim()


class ThinkBlock(StrictModel):
    """The text around a completion's reasoning, which is written even if there is none."""

    opening: str
    closing: str

    def split_reasoning(self, completion: Text) -> tuple[str, str]:
        """Return the reasoning that `completion` starts with, and the rest of its text."""
        if not isinstance(completion, str) and completion:
            first, *others = completion
            if reasoning := messages.extract_reasoning(first):
                return reasoning, messages.get_completion_text([_drop_reasoning(first), *others])
        text = messages.get_completion_text(completion)
        head, closing_tag, rest = text.partition(self.closing.strip())
        if not closing_tag:
            return "", text
        return head.lstrip().removeprefix(self.opening.strip()), rest


class Template(StrictModel):
    """How a prompt and a completion become one token sequence."""

    first: dict[str, list[int]]  # Before the first message, by role.
    later: dict[str, list[int]]  # Before any other message of the prompt.
    answer: list[int]  # Before the completion.
    end: list[int]  # After it.
    answer_type: int | None = None  # The completion's token type, for models that use types.
    reads_prompt: bool = True
    # The remaining fields reproduce the chat template of a model that was trained elsewhere.
    # Replaces `later["user"]` directly after a leading system message.
    user_after_system: list[int] | None = None
    # By role, and under "answer" for the completion.
    trims: dict[str, Trim] = Field(default_factory=dict)
    think_block: ThinkBlock | None = None
    # A guard's instructions. They precede the first message, and are never shortened.
    preamble: list[int] = Field(default_factory=list)
    # The text that is tokenized before and after that of each message.
    padding: tuple[str, str] = ("", "")
    # Questions to a chat model. It reads each window once with each of them after `end`.
    suffixes: list[list[int]] = Field(default_factory=list)

    def format_prompt(self, prompt: Text) -> tuple[tuple[str, str], ...]:
        """Return `(role, text)` for each message of `prompt` that the model reads."""
        turns = messages.get_turns(prompt) if self.reads_prompt else ()
        if not self.trims:
            return turns
        return tuple((role, self._format_text(role, text)) for role, text in turns)

    def format_completion(self, completion: Text) -> str:
        """Return the text that the model reads between `answer` and `end`."""
        if (block := self.think_block) is None:
            return self._format_text("answer", messages.get_completion_text(completion))
        reasoning, text = block.split_reasoning(completion)
        thinking = block.opening + reasoning.strip("\n") + block.closing
        return thinking + self._format_text("answer", text)

    def _format_text(self, role: str, text: str) -> str:
        return self.padding[0] + self.trims.get(role, NO_TRIM).apply(text) + self.padding[1]


def _drop_reasoning(message: Message) -> Message:
    cleared = dict.fromkeys(messages.REASONING_FIELDS + messages.REASONING_BLOCK_FIELDS)
    content, refusal = messages.get_content_text(message), messages.extract_refusal(message)
    return message | cleared | {"content": content, "refusal": refusal}


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """Return the token ids of `text`, in which special tokens count, and add none."""
    return list(tokenizer.encode(text, add_special_tokens=False))


def _get_special_ids(tokenizer: Any) -> set[int]:
    return {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}


def _build_role_headers(tokenizer: Any, start: list[int], separator: list[int]) -> dict[str, Any]:
    """Return `Template.first` and `Template.later`, with headers such as "User:"."""
    labels = {role: encode_text(tokenizer, f"{role.title()}:") for role in ROLES}
    return {
        "first": {role: start + label for role, label in labels.items()},
        "later": {role: separator + label for role, label in labels.items()},
    }


def build_encoder_template(tokenizer: Any, reads_prompt: bool = True) -> Template:
    """Return the tokenizer's own format for a pair of texts, or for the completion alone."""
    sample = tokenizer("a", "b") if reads_prompt else tokenizer("a")
    ids = sample["input_ids"]
    text_indices = [index for index, part in enumerate(sample.sequence_ids()) if part is not None]
    start, end = ids[: text_indices[0]], ids[text_indices[-1] + 1 :]
    if not reads_prompt:
        return Template(first={}, later={}, answer=start, end=end, reads_prompt=False)
    between = range(text_indices[0], text_indices[-1])
    separator = [ids[index] for index in between if index not in text_indices]
    headers = _build_role_headers(tokenizer, start, separator)
    headers["first"]["user"] = start
    answer_type = sample.get("token_type_ids", [None])[-1]
    return Template(**headers, answer=separator, end=end, answer_type=answer_type)


def build_causal_template(tokenizer: Any) -> Template:
    """Return the format in which a decoder is trained as a scorer.

    It is the chat format without a default system prompt, provided that its separators have
    special tokens, which text can't produce. Otherwise the end token separates the messages.

    Raises:
        InputError: If the tokenizer has neither such a chat format nor an end token.
    """
    special_ids = _get_special_ids(tokenizer)
    start = [token for token in tokenizer.encode("a")[:1] if token in special_ids]
    chat = build_chat_headers(tokenizer)
    if chat and special_ids.intersection(chat.answer) and special_ids.intersection(chat.end):
        end_index = next(index for index, token in enumerate(chat.end) if token in special_ids)
        first = {role: start + _remove_prefix(ids, chat.end) for role, ids in chat.later.items()}
        return chat.model_copy(update={"first": first, "end": chat.end[: end_index + 1]})
    if tokenizer.eos_token_id is None:
        raise InputError("this backbone's tokenizer has no end token. Choose another backbone.")
    end = [tokenizer.eos_token_id]
    headers = _build_role_headers(tokenizer, start, end)
    return Template(**headers, answer=headers["later"]["assistant"], end=end)


def _remove_prefix(ids: list[int], prefix: list[int]) -> list[int]:
    return ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids


def build_chat_template(tokenizer: Any) -> Template | None:
    """Return the chat format that a reward model was trained on, or None if there is none."""
    template = build_chat_headers(tokenizer)
    if template is None:
        return None
    trims = {
        "system": detect_trim(tokenizer, ["system", "user"], 0),
        "user": detect_trim(tokenizer, DIALOGUE_ROLES, 2),
        "assistant": detect_trim(tokenizer, DIALOGUE_ROLES, 1),
        "answer": detect_trim(tokenizer, DIALOGUE_ROLES, 3),
    }
    update: dict[str, Any] = {"trims": trims | {"developer": trims["system"]}}
    if separators := find_separators(tokenizer, make_messages(["system", "user"]), 2):
        update["user_after_system"] = encode_text(tokenizer, separators[1])
    if think_block := _detect_think_block(tokenizer):
        update |= {"think_block": think_block, "answer": template.later["assistant"]}
    return template.model_copy(update=update)


def build_chat_headers(tokenizer: Any) -> Template | None:
    """Return the separators of the chat format, or None if there is none."""
    dialogue = find_separators(tokenizer, make_messages(DIALOGUE_ROLES), 4)
    if dialogue is None:
        return None
    opening, to_assistant, to_user, answer, end = (
        encode_text(tokenizer, text) for text in dialogue
    )
    # A doubled separator marks the roles that a format may lack; no text can produce it.
    marked = {role: to_user * 2 + encode_text(tokenizer, f"{role.title()}:") for role in ROLES}
    later = marked | {"user": to_user, "assistant": to_assistant}
    first = {role: opening + ids for role, ids in later.items()} | {"user": opening}
    if with_system := find_separators(tokenizer, make_messages(["system", "user"]), 2):
        first["system"] = encode_text(tokenizer, with_system[0])
    return Template(first=first, later=later, answer=answer, end=end)


def detect_trim(tokenizer: Any, roles: list[str], index: int) -> Trim:
    """Return how the chat template trims message `index` of a dialogue with these `roles`."""
    dialogue = make_messages(roles)
    plain = find_separators(tokenizer, dialogue, len(roles))
    dialogue[index]["content"] = f"\n\t{PLACEHOLDER}\t\n"
    padded = find_separators(tokenizer, dialogue, len(roles))
    if plain is None or padded is None:
        return NO_TRIM
    modes = dict(enumerate(TRIM_MODES))
    left, right = (len(padded[side]) - len(plain[side]) for side in (index, index + 1))
    return Trim(left=modes.get(left, "none"), right=modes.get(right, "none"))


def _detect_think_block(tokenizer: Any) -> ThinkBlock | None:
    """Return the block that the chat template adds to the last answer only, as Qwen3's does."""
    dialogue = make_messages(DIALOGUE_ROLES)
    plain = find_separators(tokenizer, dialogue, 4)
    dialogue[-1]["reasoning_content"] = PLACEHOLDER
    with_reasoning = find_separators(tokenizer, dialogue, 5)
    if plain is None or with_reasoning is None:
        return None
    header, closing = plain[1], with_reasoning[4]
    opening = with_reasoning[3].removeprefix(header)
    if plain[3] != header + opening + closing or not closing.strip():
        return None
    # The block is tokenized with the completion's text, which never produces a special token.
    if _get_special_ids(tokenizer).intersection(encode_text(tokenizer, opening + closing)):
        return None
    return ThinkBlock(opening=opening, closing=closing)


def make_messages(roles: list[str]) -> list[Message]:
    """Return a dialogue with these `roles`, and `PLACEHOLDER` as every content."""
    return [{"role": role, "content": PLACEHOLDER} for role in roles]


def find_separators(
    tokenizer: Any, dialogue: list[Message], placeholder_count: int, **options: bool
) -> list[str] | None:
    """Return the text before, between and after the placeholders of the rendered `dialogue`.

    The result is None if the chat template is missing, rejects `dialogue`, or writes another
    number of placeholders. `options` go to the chat template.
    """
    if not tokenizer.chat_template:
        return None
    try:
        text = tokenizer.apply_chat_template(dialogue, tokenize=False, **options)
    except TemplateError, TypeError:
        return None
    separators: list[str] = text.split(PLACEHOLDER)
    return separators if len(separators) == placeholder_count + 1 else None
