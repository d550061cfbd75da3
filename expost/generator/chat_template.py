"""Tokenize a prompt for a generator in this process."""

from typing import Any

from jinja2 import TemplateError

from expost.data.messages import Text, as_messages, get_content_text
from expost.errors import InputError
from expost.generator.base import Sampling


def encode_prompt(
    tokenizer: Any, prompt: Text, sampling: Sampling, context_length: int
) -> tuple[list[int], int]:
    """Return the prompt's token ids, and the maximum number of completion tokens.

    Raises:
        InputError: The chat template rejects `prompt`, or it is empty or fills `context_length`.
    """
    messages = [
        {**message, "content": get_content_text(message)} for message in as_messages(prompt)
    ]
    if tokenizer.chat_template:
        try:
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        except TemplateError as error:
            raise InputError(f"the generator's chat template rejects the prompt: {error}") from None
    else:
        ids = tokenizer.encode("\n\n".join(message["content"] for message in messages))
    token_budget = context_length - len(ids)
    if not ids or token_budget < 1:
        raise InputError(
            f"the prompt has {len(ids):,} tokens, and the generator takes 1 to "
            f"{context_length - 1:,}."
        )
    return list(ids), min(token_budget, sampling.max_tokens or token_budget)
