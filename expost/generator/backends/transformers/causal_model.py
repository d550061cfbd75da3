"""Load a causal language model with transformers."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from expost.data.messages import Text
from expost.generator.backends.transformers.decode_state import supports_shared_prefix
from expost.generator.base import Sampling
from expost.generator.chat_template import encode_prompt
from expost.modeling import packed_linear
from expost.modeling.devices import SAFE_LOADING, translate_load_error


class CausalModel:
    """A causal language model with its tokenizer.

    Args:
        name: A Hugging Face name or a directory.
        dtype: The dtype of the weights.
        **load_options: Further arguments of `from_pretrained`.

    Raises:
        InputError: The model can't be loaded.
    """

    def __init__(self, name: str, dtype: torch.dtype, **load_options: Any):
        with translate_load_error(name):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.network: Any = AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, **SAFE_LOADING, **load_options
            )
        # With a non-contiguous input, the CPU kernel copies the head's weights for every row.
        head = self.network.get_output_embeddings()
        head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        eos_ids = self.network.generation_config.eos_token_id
        self.end_tokens = {*(eos_ids if isinstance(eos_ids, list) else [eos_ids])}
        self.end_tokens.add(self.tokenizer.eos_token_id)
        config = self.network.config.get_text_config()
        self.context_length: int = getattr(config, "max_position_embeddings", 2048)

    def prepare_for_inference(self, device: torch.device) -> None:
        """Move the network to `device`, and prepack its weights. It can no longer be trained."""
        network = self.network.to(device)
        if supports_shared_prefix(network) and packed_linear.is_supported(device, network.dtype):
            packed_linear.convert_linear_layers(network, network.dtype, network.dtype)

    @property
    def cache_bytes_per_token(self) -> int:
        """The size of the keys and values of one token, over all layers."""
        config = self.network.config.get_text_config()
        head_count = getattr(config, "num_attention_heads", 1)
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // head_count
        kv_width = head_dim * (getattr(config, "num_key_value_heads", None) or head_count)
        return int(2 * config.num_hidden_layers * kv_width * self.network.dtype.itemsize)

    def encode_prompt(self, prompt: Text, sampling: Sampling) -> tuple[list[int], int]:
        """Return the prompt's token ids, and the maximum number of completion tokens."""
        return encode_prompt(self.tokenizer, prompt, sampling, self.context_length)

    def encode_completion(self, text: str, finished: bool) -> list[int]:
        """Tokenize `text` without special tokens, and append the end token if `finished`."""
        ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return [*ids, self.tokenizer.eos_token_id] if finished else ids

    def decode(self, tokens: list[int]) -> str:
        """Return the text of `tokens`, without the end token or other special tokens."""
        text_ids = tokens[:-1] if tokens[-1] in self.end_tokens else tokens
        return str(self.tokenizer.decode(text_ids, skip_special_tokens=True))
