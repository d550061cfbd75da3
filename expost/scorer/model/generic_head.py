"""Give a classification head to the decoders for which transformers has none, such as Granite."""

from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
)
from transformers.modeling_layers import GenericForSequenceClassification


def register_classifier(config: Any) -> None:
    """Let `AutoModelForSequenceClassification` build a model for `config`, if it is a decoder's."""
    config_class = type(config)
    has_classifier = config_class in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if has_classifier or config_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return
    language_model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    # The name is saved as the architecture, from which vLLM finds its own implementation.
    name = language_model.__name__.replace("ForCausalLM", "ForSequenceClassification")
    bases = (GenericForSequenceClassification, language_model.__bases__[0])
    attributes = {"config_class": config_class, "__module__": language_model.__module__}
    classifier = type(name, bases, attributes)
    AutoModelForSequenceClassification.register(config_class, classifier, exist_ok=True)
