"""Real models small enough to train in a second, and a task that they can learn."""

import json
import random

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GOOD, RUDE, WRONG = "right thanks", "right idiot", "wrong thanks"
WORDS = "question right wrong thanks idiot well so user assistant system".split()


def make_labelled_rows(prompt_count, seed=0, per_prompt=4):
    """Return rows whose first word decides `true` and whose second word decides `polite`."""
    rng = random.Random(seed)
    rows = []
    for index in range(prompt_count):
        for _ in range(per_prompt):
            true, polite = rng.random() < 0.5, rng.random() < 0.6
            words = ["right" if true else "wrong", "thanks" if polite else "idiot"]
            words += rng.choices(["well", "so"], k=rng.randrange(4))
            prompt = f"question {seed} {index}"
            rows.append(
                {"prompt": prompt, "completion": " ".join(words), "true": true, "polite": polite}
            )
    return rows


def write_jsonl(path, rows):
    """Write `rows` as JSON Lines, and return `path`."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_settings(backbone, **changes):
    """Return `TrainConfig` keys with which a tiny model learns the task."""
    defaults = {"epochs": 4, "learning_rate": 3e-3, "dtype": "float32", "patience": 4}
    return {"backbone": str(backbone)} | defaults | changes


def train(data, out, backbone, **changes):
    """Train a scorer with `settings`, and return its test summary."""
    import expost

    return expost.train(data, out, expost.TrainConfig(**make_settings(backbone, **changes)))


def make_chat_tokenizer(extra_texts=()):
    """Return a byte-level tokenizer with a chat template and tokens for `WORDS`."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    tokenizer = ByteLevelBPETokenizer()
    texts = [" ".join(WORDS), *WORDS, *extra_texts] * 5
    tokenizer.train_from_iterator(
        texts,
        400 + 100 * bool(extra_texts),
        special_tokens=["<|im_end|>", "<|im_start|>"],
        show_progress=False,
    )
    # Padding is the end token, as in many real models.
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def save_causal_model(
    directory, model_type="llama", head="AutoModelForCausalLM", tokenizer=None, **changes
):
    """Save a random decoder with `changes` to its config, and return `directory`."""
    import torch
    import transformers

    tokenizer = tokenizer or make_chat_tokenizer()
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | changes)
    getattr(transformers, head).from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def save_encoder_model(directory):
    """Save a random BERT encoder, and return `directory`."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *"0123456789[]:"]
    words += [f"##{digit}" for digit in range(10)]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(
        directory
    )
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
        initializer_range=0.1,
    )
    BertModel(config).save_pretrained(directory)
    return directory
