"""Other ways to run the same weights on the same tokens, each at its fastest settings."""

import numpy as np
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from expost.modeling.devices import choose_dtype, select_device


class TransformersScorer:
    """Length-sorted batches. Right padding needs no mask under causal attention."""

    def __init__(self, directory, scorer, batch_tokens=1024):
        self.device, self.renderer = select_device(), scorer.renderer
        self.batch_tokens = batch_tokens
        self.needs_mask = not scorer.manifest.packed
        dtype = choose_dtype("auto", self.device)
        model = AutoModelForSequenceClassification.from_pretrained(directory, dtype=dtype)
        self.model = model.to(self.device)

    @torch.inference_mode()
    def __call__(self, candidates):
        """Return the logits of (prompt, completion) pairs, with shape [candidate, output]."""
        rendered = self.renderer.render(candidates)
        rows = [torch.tensor(candidate.windows[0].ids) for candidate in rendered]
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        logits = np.empty((len(rows), self.model.config.num_labels))
        pad_id = self.model.config.pad_token_id
        while order:
            batch_size = max(1, self.batch_tokens // len(rows[order[0]]))
            batch, order = order[:batch_size], order[batch_size:]
            ids = pad_sequence([rows[index] for index in batch], True, pad_id).to(self.device)
            mask = ids != pad_id if self.needs_mask else None
            logits[batch] = self.model(ids, mask).logits.float().cpu().numpy()
        return logits


def train_with_trl(backbone, pairs, out, **settings):
    """Train a reward model with TRL, save it in `out`, and return its reward function."""
    from trl import RewardConfig, RewardTrainer

    tokenizer = AutoTokenizer.from_pretrained(backbone)
    model = AutoModelForSequenceClassification.from_pretrained(
        backbone, num_labels=1, dtype=torch.float32
    )
    model.get_input_embeddings().requires_grad_(False)

    def tokenize(prompt, completion):
        if not tokenizer.chat_template:
            return tokenizer(prompt, completion)["input_ids"]
        return tokenizer(
            f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{completion}<|im_end|>"
        )["input_ids"]

    rows = [
        {f"{side}_ids": tokenize(pair["prompt"], pair[side]) for side in ("chosen", "rejected")}
        for pair in pairs
    ]
    if tokenizer.chat_template:
        tokenizer.pad_token = "<|im_start|>"
        model.config.pad_token_id = tokenizer.pad_token_id
    on_cpu = select_device().type == "cpu"
    if on_cpu:
        model.set_attn_implementation("eager")  # Faster backwards on a CPU.
    config = RewardConfig(
        str(out),
        use_cpu=on_cpu,
        bf16=choose_dtype("auto", select_device()) == torch.bfloat16,
        activation_checkpointing=False,
        warmup_steps=0.1,
        max_length=None,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    trainer = RewardTrainer(
        model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model(str(out))

    def compute_reward(prompt, completion):
        input_ids = torch.tensor([tokenize(prompt, completion)], device=model.device)
        return model.eval()(input_ids).logits.item()

    return compute_reward
