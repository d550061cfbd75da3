"""A Hugging Face sequence classifier that takes windows, packed or padded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from expost.scorer.model import attention
from expost.scorer.model.token_trie import pack_windows
from expost.scorer.tokenization import Window


class Logits(NamedTuple):
    """The outputs of a training pass.

    Attributes:
        final: Shape [window, output].
        prefixes: Shape [token, output], window after window: the output after 0 tokens of the
            completion, after 1, and so on. None for an encoder.
    """

    final: torch.Tensor
    prefixes: torch.Tensor | None


def is_causal(model: Any) -> bool:
    """Return whether `model` is a decoder, to which transformers gives a linear `score` head."""
    return isinstance(getattr(model, "score", None), torch.nn.Linear)


class ScorerModel(torch.nn.Module):
    """The model as training calls it. `ModelRunner` runs it for inference.

    Args:
        model: A Hugging Face sequence classifier.
        packed: Whether to pack sequences, so that a shared prefix is read once.
        answer_type: The token type of the completion, for encoders that use token types.
    """

    def __init__(self, model: Any, packed: bool, answer_type: int | None):
        super().__init__()
        self.model = model
        self.packed = packed
        self.answer_type = answer_type
        self.is_causal = is_causal(model)
        self.compute_dtype = model.dtype
        if packed:
            model.set_attn_implementation(attention.PACKED_ATTENTION)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return torch.device(self.model.device)

    def forward(self, windows: Sequence[Window]) -> Logits:
        """Run all `windows` in one forward pass."""
        if self.packed:
            return self._forward_tries(windows)
        final, token_logits = self.forward_padded(windows)
        if token_logits is None:
            return Logits(final, None)
        prefixes = [
            logits[window.start - 1 : len(window.ids) - 1]
            for window, logits in zip(windows, token_logits, strict=True)
        ]
        return Logits(final, torch.cat(prefixes))

    def forward_packed(self, batch: attention.PackedBatch) -> torch.Tensor:
        """Return the output after each token of `batch`, with shape [token, output]."""
        hidden_states = self.model.base_model(
            input_ids=torch.tensor([batch.token_ids], device=self.device),
            position_ids=torch.tensor([batch.positions], device=self.device),
            packed_batch=batch,
            use_cache=False,
        ).last_hidden_state[0]
        head = self.model.score
        with torch.autocast(self.device.type, enabled=False):
            return torch.as_tensor(head(hidden_states.to(head.weight.dtype))).float()

    def forward_padded(self, windows: Sequence[Window]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Run `windows` as a right-padded batch.

        Returns:
            The classifier's outputs, with shape [window, output], and for a causal model also the
            output after each token, with shape [window, token, output].
        """
        rows = [torch.tensor(window.ids) for window in windows]
        input_ids = pad_sequence(rows, True, self.model.config.get_text_config().pad_token_id)
        columns = torch.arange(input_ids.shape[1])
        is_token = columns < torch.tensor([[len(row)] for row in rows])
        inputs = {"input_ids": input_ids, "attention_mask": is_token}
        if self.answer_type is not None:
            is_completion = columns >= torch.tensor([[window.start] for window in windows])
            inputs["token_type_ids"] = (is_completion & is_token) * self.answer_type
        inputs = {name: tensor.long().to(self.device) for name, tensor in inputs.items()}
        if not self.is_causal:
            return self.model(**inputs).logits.float(), None
        # transformers applies the head to every token, but returns only the last token's output.
        head_outputs: list[torch.Tensor] = []
        with self.model.score.register_forward_hook(lambda *call: head_outputs.append(call[-1])):
            final = self.model(**inputs).logits
        return final.float(), head_outputs[0].float()

    def _forward_tries(self, windows: Sequence[Window]) -> Logits:
        placements = pack_windows(windows)
        offsets, masks = {}, []
        token_ids: list[int] = []
        positions: list[int] = []
        for trie in dict.fromkeys(trie for trie, _ in placements):
            offsets[trie] = len(token_ids)
            token_ids += trie.tokens
            positions += trie.depths
            masks.append(trie.build_attention_mask())
        kernel = attention.create_kernel(masks, None, self.device, self.compute_dtype)
        logits = self.forward_packed(attention.PackedBatch(token_ids, positions, kernel))

        final_indices, prefix_indices = [], []
        for window, (trie, path) in zip(windows, placements, strict=True):
            final_indices.append(offsets[trie] + path[-1])
            prefix_indices += [offsets[trie] + node for node in path[window.start - 1 : -1]]
        return Logits(logits[final_indices], logits[prefix_indices])
