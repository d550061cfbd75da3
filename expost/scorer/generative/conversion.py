"""Convert a language model to a sequence classifier whose head holds its label tokens' rows."""

import logging
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig

from expost.errors import InputError
from expost.modeling.devices import select_device
from expost.scorer.generative.templates import (
    build_guard_template,
    build_question_template,
    find_guard_labels,
)
from expost.scorer.generative.verdicts import EXAMPLE, MAX_REPLY_TOKENS, YES_NO, find_verdict
from expost.scorer.model.backbone import load_trained_model
from expost.scorer.model.generic_head import register_classifier
from expost.scorer.template import Template, encode_text
from expost.scorer.tokenization import Renderer

log = logging.getLogger(__name__)

# Long enough for any guard's instructions and the example.
EXAMPLE_MAX_LENGTH = 100_000


def convert_generative_model(name: str, questions: list[str]) -> tuple[Any, Any, Template]:
    """Return a classifier, its tokenizer and its template, for a guard or a chat model.

    Args:
        name: A Hugging Face name or a directory.
        questions: Yes-or-no questions for a chat model. A guard takes none.

    Raises:
        InputError: If `questions` doesn't suit the model, or its labels can't be identified.
    """
    model, tokenizer = load_trained_model(name, "auto", AutoModelForCausalLM)
    guard_labels = find_guard_labels(tokenizer)
    if len(guard_labels) < 2 and not questions:
        raise InputError(
            f"{name} is a generative model, and its chat template is not a guard's. Pass a "
            'yes-or-no question about the answer, as in --question "Is the answer correct?".'
        )
    if len(guard_labels) >= 2 and questions:
        raise InputError(
            f"{name} is a guard, whose chat template asks its own question. Leave out --question."
        )
    if questions:
        template = build_question_template(tokenizer, questions)
        labels = [label.capitalize() for label in YES_NO]
    else:
        template = build_guard_template(tokenizer)
        leading_ids, labels = _read_guard_format(model, tokenizer, template, guard_labels)
        template = template.model_copy(update={"end": template.end + leading_ids})
    label_ids = [_get_first_token(tokenizer, label) for label in labels]
    if len(set(label_ids)) < len(labels):
        raise InputError(f"{name} starts two of the labels {labels} with the same token.")
    log.info("Reading the logits of %s.", ", ".join(map(repr, labels)))
    return _replace_head(model, template, label_ids, labels), tokenizer, template


def _get_first_token(tokenizer: Any, label: str) -> int:
    # After a newline, since SentencePiece would put a space before the first word of a text.
    newline_ids, ids = encode_text(tokenizer, "\n"), encode_text(tokenizer, "\n" + label)
    is_separate = ids[: len(newline_ids)] == newline_ids
    return ids[len(newline_ids)] if is_separate else encode_text(tokenizer, label)[0]


def _read_guard_format(
    model: Any, tokenizer: Any, template: Template, guard_labels: set[str]
) -> tuple[list[int], list[str]]:
    """Return the tokens that the guard writes before its label, and the labels as it spells them.

    These differ between guards and versions: "Safety:", "<score>", two newlines, or nothing.
    """
    renderer = Renderer(tokenizer.backend_tokenizer, template, EXAMPLE_MAX_LENGTH)
    input_ids = renderer.render([EXAMPLE])[0].windows[0].ids
    inputs = torch.tensor([input_ids], device=select_device())
    # The model's own settings could sample, or penalise the labels for occurring in the prompt.
    model.generation_config = GenerationConfig(
        max_new_tokens=MAX_REPLY_TOKENS, eos_token_id=model.generation_config.eos_token_id
    )
    output = model.to(inputs.device).generate(inputs, attention_mask=torch.ones_like(inputs))
    reply_ids = output[0, len(input_ids) :].tolist()
    # Decoded after the prompt's last token, so that a leading space is kept.
    texts = [
        tokenizer.decode(input_ids[-1:] + reply_ids[:end]) for end in range(len(reply_ids) + 1)
    ]
    verdict = find_verdict([text[len(previous) :] for previous, text in pairwise(texts)])
    labels = [label for label in verdict.label_set if label in guard_labels] if verdict else []
    if verdict is None or len(labels) < 2:
        raise InputError(
            f"the guard's reply {tokenizer.decode(reply_ids)!r} has none of the labels that its "
            f"chat template names: {', '.join(sorted(guard_labels))}."
        )
    return reply_ids[: verdict.token_index], [verdict.format_label(label) for label in labels]


def _replace_head(model: Any, template: Template, label_ids: list[int], labels: list[str]) -> Any:
    config = model.config
    config.id2label = {index: label.strip() for index, label in enumerate(labels[1:])}
    config.label2id = {label: index for index, label in config.id2label.items()}
    config.problem_type = "multi_label_classification"
    # transformers reads the last token that isn't padding.
    last_ids = {ids[-1] for ids in (template.end, *template.suffixes) if ids}
    config.get_text_config().pad_token_id = min(set(range(len(last_ids) + 1)) - last_ids)
    register_classifier(config)
    with torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(config)  # type: ignore[no-untyped-call]
    setattr(classifier, classifier.base_model_prefix, getattr(model, classifier.base_model_prefix))
    rows = model.get_output_embeddings().weight.detach()[label_ids]
    classifier.score.weight = torch.nn.Parameter(rows[1:] - rows[0])
    return classifier.eval()
