"""Load a Hugging Face model, and choose its template, `max_length` and packing."""

import logging
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from expost.errors import InputError
from expost.modeling.devices import SAFE_LOADING, translate_load_error
from expost.scorer.model.attention import UnsupportedPackingError
from expost.scorer.model.context_length import resolve_max_length
from expost.scorer.model.deberta import skip_unused_positions
from expost.scorer.model.generic_head import register_classifier
from expost.scorer.model.scorer_model import ScorerModel, is_causal
from expost.scorer.template import Template, build_causal_template, build_encoder_template
from expost.scorer.tokenization import Renderer, Window

log = logging.getLogger(__name__)

GENERATIVE_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


@dataclass
class Backbone:
    """A model with its tokenizer, and the renderer that builds its inputs."""

    network: ScorerModel
    tokenizer: Any
    renderer: Renderer

    @classmethod
    def assemble(
        cls, model: Any, tokenizer: Any, template: Template, max_length: int, packed: bool
    ) -> Backbone:
        """Combine a loaded model and tokenizer with the template that renders its input."""
        renderer = Renderer(tokenizer.backend_tokenizer, template, max_length)
        return cls(ScorerModel(model, packed, template.answer_type), tokenizer, renderer)


def is_generative(name: str | Path) -> bool:
    """Return whether the checkpoint `name` is of a decoder with a language-modelling head."""
    architectures = getattr(_read_config(name), "architectures", None) or []
    return any(architecture.endswith(GENERATIVE_SUFFIXES) for architecture in architectures)


def _read_config(name: str | Path) -> Any:
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError, ValueError:
        return None  # An adapter has no config. Loading the model reports any other cause.


def load_trained_model(
    name: str | Path, dtype: torch.dtype | str, auto_class: Any = AutoModelForSequenceClassification
) -> tuple[Any, Any]:
    """Return a model of `auto_class` whose weights are all trained, and its tokenizer.

    Raises:
        InputError: If the model can't be loaded, or its checkpoint lacks some weights.
    """
    model, tokenizer, missing = _load_model(name, auto_class, dtype=dtype)
    if missing:
        raise InputError(
            f"{name} has no trained weights for {', '.join(sorted(missing)[:3])}. "
            "Give a reward model, classifier, guard or chat model, or run `expost train`."
        )
    return model, tokenizer


def create_backbone(
    name: str, criteria: list[str], max_length: int | None, dtype: torch.dtype
) -> Backbone:
    """Load a pretrained model with a new classification head of one logit per criterion."""
    model, tokenizer, _ = _load_model(
        name,
        AutoModelForSequenceClassification,
        dtype=dtype,
        id2label=dict(enumerate(criteria)),
        label2id={criterion: index for index, criterion in enumerate(criteria)},
        problem_type="multi_label_classification",
        ignore_mismatched_sizes=True,
    )
    length = resolve_max_length(model, tokenizer, max_length)
    if not is_causal(model):
        return Backbone.assemble(model, tokenizer, build_encoder_template(tokenizer), length, False)
    template = build_causal_template(tokenizer)
    # transformers reads the last token that isn't padding, so padding must differ from the end.
    model.config.get_text_config().pad_token_id = int(template.end[-1] == 0)
    packed = is_packing_exact(model, template, length)
    torch.nn.init.zeros_(model.score.weight)
    return Backbone.assemble(model, tokenizer, template, length, packed)


def _load_model(name: str | Path, auto_class: Any, **options: Any) -> tuple[Any, Any, set[str]]:
    register_classifier(_read_config(name))
    with translate_load_error(name):
        model, report = auto_class.from_pretrained(
            name, output_loading_info=True, **SAFE_LOADING, **options
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"{name} has no fast tokenizer. Choose a model with a tokenizer.json.")
    config = model.config.get_text_config()
    config.use_cache = False
    if config.pad_token_id is None:
        config.pad_token_id = tokenizer.pad_token_id or 0
    skip_unused_positions(model)
    return model.eval(), tokenizer, set(report["missing_keys"])


@torch.no_grad()
def is_packing_exact(model: Any, template: Template, max_length: int) -> bool:
    """Return whether packed sequences give the same logits as separate ones.

    Recurrent layers, position biases and local attention ignore the trie's attention mask.
    """
    config = model.config.get_text_config()
    window_size = getattr(config, "sliding_window", None) or getattr(
        config, "attention_chunk_size", None
    )
    is_exact = (
        model.is_backend_compatible()
        and (window_size or max_length) >= max_length
        and not getattr(config, "attn_logit_softcapping", None)
        and template.end[-1:] not in ([], [config.pad_token_id])
    )
    if is_exact:
        windows = [Window([5, 6, *range(7 + i, 12 + 2 * i), *template.end], 2) for i in range(3)]
        original = model.config._attn_implementation
        separate = ScorerModel(model, False, None)(windows).final
        try:
            packed = ScorerModel(model, True, None)(windows).final
            tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
            is_exact = bool((packed - separate).abs().max() <= tolerance * separate.abs().max())
        except UnsupportedPackingError:
            is_exact = False
        except (TypeError, ValueError, RuntimeError) as error:
            if not _is_architecture_error(error):
                raise
            is_exact = False
        finally:
            model.set_attn_implementation(original)
    if not is_exact:
        log.info("This architecture can't share a prompt, so each candidate is read alone.")
    return bool(is_exact)


def _is_architecture_error(error: Exception) -> bool:
    """Return whether the model's own code raised `error`, and not expost's or the allocator."""
    if isinstance(error, torch.OutOfMemoryError):
        return False
    # Other libraries raise on behalf of their caller, so their frames are skipped.
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("expost", "transformers"):
            return bool(package == "transformers")
    return False
