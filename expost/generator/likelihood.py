"""Log-likelihoods and KL divergences of completions under a language model."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from expost.data.messages import get_completion_text
from expost.data.records import Row
from expost.errors import InputError
from expost.generator.backends.transformers.causal_model import CausalModel
from expost.generator.backends.transformers.decode_state import DecodeState
from expost.generator.base import Sampling
from expost.modeling.devices import choose_dtype, select_device
from expost.stats.arrays import Floats
from expost.utils.progress import open_progress_bar

Ids = Sequence[int]
# Limits the logits, which have one row of vocabulary size per completion token.
BATCH_COMPLETION_TOKENS = 512
BATCH_TOKENS = 8192
MIN_CHUNK_TOKENS = 10


def compute_completion_logits(
    network: Any, prompts: Sequence[Ids], completions: Sequence[Ids]
) -> torch.Tensor:
    """Return the logits that predict each completion token, prefilling equal prompts once.

    The shape is [token, vocabulary], with the tokens of all `completions` concatenated.
    """
    unique_prompts = list(dict.fromkeys(map(tuple, prompts)))
    prompt_indices = {prompt: index for index, prompt in enumerate(unique_prompts)}
    rows = torch.tensor(
        [prompt_indices[tuple(prompt)] for prompt in prompts], device=network.device
    )
    prefill = DecodeState(network, unique_prompts)
    prefill.reorder_cache(rows)
    ids = pad_sequence([torch.tensor(row) for row in completions], True, -1).to(network.device)
    # The row of each token's logits in the result.
    output_indices = (ids >= 0).flatten().cumsum(0).view(ids.shape) - 1
    logit_chunks, index_chunks = [prefill.logits[rows]], [output_indices[:, 0]]
    cache, mask, start = prefill.cache, prefill.mask, 0
    # Each chunk ends at the median length of the remaining rows, which limits padding.
    while len(remaining_rows := (ids[:, start + 1 :] >= 0).any(1).nonzero()[:, 0]):
        cache.reorder_cache(remaining_rows)
        ids, output_indices, mask = (
            ids[remaining_rows],
            output_indices[remaining_rows],
            mask[remaining_rows],
        )
        lengths = (ids >= 0).sum(1)
        end = min(max(int(lengths.median()), start + MIN_CHUNK_TOKENS), int(lengths.max()) - 1)
        mask = torch.cat([mask, ids[:, start:end] >= 0], dim=1)
        output = network(
            input_ids=ids[:, start:end].clamp(min=0),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1)[:, start - end :],
            cache=cache,
            use_cache=True,
        )
        is_token = ids[:, start + 1 : end + 1] >= 0
        logit_chunks.append(output.logits[is_token])
        index_chunks.append(output_indices[:, start + 1 : end + 1][is_token])
        cache, start = output.cache, end
    return torch.cat(logit_chunks)[torch.cat(index_chunks).argsort()].float()


class LikelihoodModel:
    """Evaluates completions. A row that is empty or exceeds the context length gets NaN.

    Args:
        name: A Hugging Face name or a directory.
        temperature: Divides the logits.
    """

    def __init__(self, name: str, temperature: float = 1.0):
        device = select_device()
        self.model = CausalModel(name, choose_dtype("auto", device))
        self.model.prepare_for_inference(device)
        self.temperature = temperature

    def compute_log_likelihoods(
        self, rows: Sequence[Row], with_end: bool = True
    ) -> tuple[Floats, Floats]:
        """Return each completion's log-likelihood and token count.

        With `with_end`, a finished completion includes its end token.
        """
        totals, counts = np.full((2, len(rows)), np.nan)
        for indices, prompts, completions in self._iter_batches(rows, with_end):
            log_probs_tv = self._compute_log_probs(prompts, completions)
            totals[indices] = sum_by_row(_gather_targets(log_probs_tv, completions), completions)
            counts[indices] = [len(ids) for ids in completions]
        return totals, counts

    def compute_kl(self, reference: LikelihoodModel, rows: Sequence[Row]) -> tuple[Floats, Floats]:
        """Return two per-row estimates of the sequence KL from this model to `reference`.

        The first is the log-likelihood ratio. The second sums the exact KL at each token, and has
        lower variance. Both are unbiased if `rows` are samples of this model.
        """
        ratios, divergences = np.full((2, len(rows)), np.nan)
        for indices, prompts, completions in self._iter_batches(rows, True):
            log_probs_tv = self._compute_log_probs(prompts, completions)
            log_ratios_tv = log_probs_tv - reference._compute_log_probs(prompts, completions)
            ratios[indices] = sum_by_row(_gather_targets(log_ratios_tv, completions), completions)
            divergences[indices] = sum_by_row(
                (log_probs_tv.exp() * log_ratios_tv).sum(1), completions
            )
        return ratios, divergences

    @torch.inference_mode()
    def compute_last_hidden_states(self, texts: Sequence[str]) -> Floats:
        """Return the hidden state of the last token of each text, of shape [text, feature]."""
        network = self.model.network
        states = np.full((len(texts), network.get_output_embeddings().in_features), np.nan)
        for index, text in enumerate(texts):
            ids = self.model.encode_completion(text, finished=False)
            if 0 < len(ids) <= self.model.context_length:
                output = network.base_model(torch.tensor([ids], device=network.device))
                states[index] = output.last_hidden_state[0, -1].float().cpu().numpy()
        return states

    @torch.inference_mode()
    def _compute_log_probs(self, prompts: list[Ids], completions: list[Ids]) -> torch.Tensor:
        logits_tv = compute_completion_logits(self.model.network, prompts, completions)
        return (logits_tv / self.temperature).log_softmax(1)

    def _iter_batches(
        self, rows: Sequence[Row], with_end: bool
    ) -> Iterator[tuple[list[int], list[Ids], list[Ids]]]:
        batch: list[tuple[int, Ids, Ids]] = []
        max_completion_length = max_total_length = 0
        with open_progress_bar("Measuring likelihoods", len(rows)) as advance:
            for index, row in enumerate(rows):
                advance(1)
                if not (encoded := self._encode(row, with_end)):
                    continue
                completion_length, total_length = len(encoded[1]), sum(map(len, encoded))
                row_count = len(batch) + 1
                if batch and (
                    row_count * max(max_completion_length, completion_length)
                    > BATCH_COMPLETION_TOKENS
                    or row_count * max(max_total_length, total_length) > BATCH_TOKENS
                ):
                    yield _unzip_batch(batch)
                    batch, max_completion_length, max_total_length = [], 0, 0
                batch.append((index, *encoded))
                max_completion_length, max_total_length = (
                    max(max_completion_length, completion_length),
                    max(max_total_length, total_length),
                )
            if batch:
                yield _unzip_batch(batch)

    def _encode(self, row: Row, with_end: bool) -> tuple[Ids, Ids] | None:
        try:
            prompt, token_budget = self.model.encode_prompt(row.prompt, Sampling(max_tokens=None))
        except InputError:
            return None
        finished = with_end and row.finish_reason != "length"
        completion = self.model.encode_completion(get_completion_text(row.completion), finished)
        return (prompt, completion) if 0 < len(completion) <= token_budget else None


def _unzip_batch(batch: list[tuple[int, Ids, Ids]]) -> tuple[list[int], list[Ids], list[Ids]]:
    indices, prompts, completions = zip(*batch, strict=True)
    return list(indices), list(prompts), list(completions)


def _gather_targets(values_tv: torch.Tensor, completions: list[Ids]) -> torch.Tensor:
    tokens = torch.tensor([token for row in completions for token in row], device=values_tv.device)
    return values_tv.gather(1, tokens[:, None])[:, 0]


def sum_by_row(values_t: torch.Tensor, completions: Sequence[Ids]) -> list[float]:
    """Sum `values_t`, which has one value per token of `completions`, over each completion."""
    return [part.sum().item() for part in values_t.split([len(row) for row in completions])]
