"""convert_to_gguf.py OUTPUT_PATH: write SmolLM2-135M-Instruct in llama.cpp's format."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download_json(filename: str) -> Any:
    return json.loads(Path(hf_hub_download(MODEL, filename)).read_text())


def add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    tokenizer = download_json("tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    token_types = [gguf.TokenType.NORMAL] * len(vocabulary)
    for token in tokenizer["added_tokens"]:
        token_types[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(token_types)
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(download_json("tokenizer_config.json")["chat_template"])


def add_tensors(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # RoPE pairs adjacent rows in llama.cpp, and a head's halves in transformers.
            halves = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1])
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        converted = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), converted.numpy())


def convert_model(output_path: str) -> None:
    config = download_json("config.json")
    writer = gguf.GGUFWriter(output_path, "llama")
    add_architecture(writer, config)
    add_tokenizer(writer, config)
    add_tensors(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert_model(sys.argv[1])
