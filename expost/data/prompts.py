"""Build the prompt of a record from its prompt, system, history and context columns."""

import re
from typing import Any

from expost.data.cells import decode_structure, holds_messages, is_blank, is_missing
from expost.data.conversation import (
    add_context,
    parse_history,
    parse_prompt_transcript,
    parse_text,
    prepend_messages,
    render_context,
    select_thread,
)
from expost.data.messages import Text, as_messages, get_completion_text, get_turns
from expost.data.schema import Fields, Origin
from expost.errors import InputError

# In order of precedence. A record without `prompt` has its prompt in one of the others.
PROMPT_FIELDS = ("prompt", "input", "history", "context")
CONTEXT_FIELDS = {"system", "history", "context", "input"}
LABEL_TEXTS = {"true", "false", "yes", "no", "0", "1", "0.0", "1.0"}
# Evaluation sets use a `system` column for the name of the model that answered.
MODEL_NAME = re.compile(
    r"[\w./:@+-]{0,79}[\w+]"
    r"|(?i:(chat)?gpt|claude|llama|gemini|gemma|mi[sx]tral|qwen|bing|model|system|baseline)"
    r"[\w.-]*( [\w.-]*\w){1,2}",
    re.ASCII,
)


class PromptBuilder:
    """The prompt of one record.

    Attributes:
        base: The prompt without context, or None if the record has none. The messages of a
            `messages` column may still end in the answer.
        is_conversation: Whether `base` is the `messages` column.
        is_transcript: Whether `base` was a transcript, whose answers start with a space.
    """

    def __init__(self, fields: Fields):
        self._fields = fields
        self._prompt_field: str | None = None
        self.base: Text | None = None
        messages = decode_structure(fields.peek("messages"))
        # Beside a prompt, text in a column such as `conversation` is an id or a title.
        is_other_text = not isinstance(messages, list | dict) and "prompt" in fields
        self.is_conversation = not is_blank(messages) and not is_other_text
        self.is_transcript = False
        if self.is_conversation:
            fields.get("messages")
            if not is_blank(last_id := fields.get("last_message_id")):
                messages = select_thread(messages, last_id)
            self.base = parse_text(messages, "prompt")
        else:
            self._prompt_field = next((name for name in PROMPT_FIELDS if name in fields), None)
            value = fields.get(self._prompt_field) if self._prompt_field else None
            if self._prompt_field == "history":
                value = parse_history(value)
            if value is not None and value != "" and value != []:
                self.base = parse_text(value, "prompt")
        if self.base and (messages := parse_prompt_transcript(self.base)):
            self.base, self.is_transcript = messages, True

    def require_base(self) -> Text:
        """Return `base`, or raise an InputError that says why there is none."""
        if self.base is not None:
            return self.base
        if self._prompt_field or "messages" in self._fields:
            raise InputError(
                "the prompt is empty. Fill it in on every row, also under merged cells"
            )
        raise InputError(
            f"no prompt among the columns {self._fields.list_sources()}. "
            "Name it with --column prompt=NAME"
        )

    def split_final_answer(self) -> Text | None:
        """Remove and return the assistant message that ends the `messages` column, if any."""
        base = self.base
        if not self.is_conversation or not isinstance(base, list):
            return None
        if base[-1]["role"] != "assistant":
            return None
        if len(base) == 1:
            raise InputError("the messages hold an answer but no prompt")
        self.base = base[:-1]
        return base[-1:]

    def exclude_answers(self, answers: list[Text]) -> None:
        """Reconcile `messages` with the separate `answers` and a separate `prompt` column."""
        if not self.is_conversation or not isinstance(self.base, list):
            return
        texts = [get_completion_text([message]).strip() for message in self.base]
        value = self._fields.peek("prompt")
        question = None if is_blank(value) else parse_text(value, "prompt")
        question_text = get_completion_text(as_messages(question or "")[-1:]).strip()
        answer_texts = [get_completion_text(as_messages(text)[-1:]).strip() for text in answers]
        if texts[-1] in answer_texts or (question and texts[-2:-1] == [question_text]):
            self.split_final_answer()
        elif question and self.base[-1]["role"] in ("system", "assistant"):
            self.base = prepend_messages(question, self.base)
            texts.append(question_text)
        if question_text in texts:
            self._fields.get("prompt")

    def strip_prompt(self, answer: Text) -> Text:
        """Return `answer` without its first messages, if those repeat `base`."""
        if isinstance(answer, str) or len(answer) < 2 or self.base is None:
            return answer
        prompt_turns = get_turns(self.base)
        if get_turns(answer[:-1])[: len(prompt_turns)] == prompt_turns:
            return answer[len(prompt_turns) :]
        return answer

    def build(self, prompt: Text) -> Text:
        """Return `prompt` with the record's system message, history and context."""
        fields = self._fields
        if fields.schema.fields.keys().isdisjoint(CONTEXT_FIELDS):
            return prompt
        earlier: list[Text] = [parse_history(value) for value in self._get_values("history")]
        before = [text for text in earlier if isinstance(text, str)]
        after: list[str] = []
        for field, texts in (("context", before), ("input", after)):
            for value in self._get_values(field):
                if holds_messages(value):
                    earlier.append(parse_text(value, field))
                else:
                    is_list = field == "context" and str(value)[:1] == "["
                    texts.append(render_context(decode_structure(value) if is_list else value))
        prompt = add_context(prompt, before, after)
        for messages in reversed(earlier):
            if isinstance(messages, list):
                prompt = prepend_messages(prompt, messages)
        if system := self._read_system_message():
            prompt = prepend_messages(prompt, as_messages(system, "system"))
        return parse_text(prompt, "prompt")

    def _get_values(self, field: str) -> list[Any]:
        values = self._fields.get_all(field)[field == self._prompt_field :]
        if field == "input":
            return [value for value in values if not is_blank(value)]
        for value in values:
            if isinstance(value, str | int | float) and str(value).lower() in LABEL_TEXTS:
                source = self._fields.get_column(field).source
                raise InputError(
                    f"the {field} is {value!r}, which looks like a label. List its column in "
                    f"--criteria, or pass --column ignore={source}"
                )
        return [value for value in values if not is_missing(value)]

    def _read_system_message(self) -> Text | None:
        fields = self._fields
        value = fields.peek("system")
        if is_missing(value) or is_blank(value):
            fields.get("system")
            return None
        column = fields.get_column("system")
        may_name_model = column.name == "system" and column.origin != Origin.OPTION
        is_sharegpt = "messages" in fields and fields.get_column("messages").name == "conversations"
        if may_name_model and not is_sharegpt and MODEL_NAME.fullmatch(str(value).strip()):
            note = (
                f"rows have a model's name in {column.source!r}, which is not read as a system "
                f"message. To read it as one, pass --column system={column.source}"
            )
            fields.usage.notes[note] += 1
            return None
        return parse_text(fields.get("system"), "system")
