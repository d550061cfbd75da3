"""Models with random weights in the shapes of real ones, and random text for them."""

import random

from common import WORK_DIRECTORY
from transformers import AutoConfig

from expost.modeling.devices import select_device
from support.tiny import WORDS, make_chat_tokenizer, save_causal_model

SIZE_NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "tiny": (64, 128, 2, 2, 1, 512),
    "small": (576, 1536, 4, 9, 3, 49152),  # Four layers of SmolLM2-135M.
    "0.4b": (960, 2560, 32, 15, 5, 49152),  # SmolLM2-360M.
    "1.7b": (2048, 8192, 24, 32, 32, 49152),  # SmolLM2-1.7B.
    "8b": (4096, 14336, 32, 32, 8, 128256),  # Llama 3.1 8B.
}
MAX_POSITIONS = 2048
rng = random.Random(0)


def make_text(word_count):
    return " ".join(rng.choices(WORDS, k=rng.randint(word_count // 2, word_count * 3 // 2)))


def get_config_values(shape):
    sizes = dict(zip(SIZE_NAMES, SHAPES[shape], strict=True))
    return sizes | {"max_position_embeddings": MAX_POSITIONS, "tie_word_embeddings": True}


def get_or_build_backbone(shape):
    directory = WORK_DIRECTORY / f"device-{shape}" / "backbone"
    # The tokenizer is written last, so an interrupted build is repeated.
    if not (directory / "tokenizer.json").exists():
        with select_device():
            save_causal_model(directory, **get_config_values(shape))
    return directory


def save_without_weights(shape):
    """Return a model directory for vLLM's `--load-format dummy`."""
    directory = WORK_DIRECTORY / f"device-{shape}" / "config"
    values = get_config_values(shape) | {"architectures": ["LlamaForCausalLM"], "eos_token_id": 0}
    AutoConfig.for_model("llama", dtype="bfloat16", **values).save_pretrained(directory)
    make_chat_tokenizer().save_pretrained(directory)
    return directory
