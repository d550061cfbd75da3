"""Packed attention against plain transformers, and the check that decides whether to pack."""

from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from expost.scorer.model import attention, attention_cuda
from expost.scorer.model.backbone import create_backbone
from expost.scorer.model.scorer_model import ScorerModel
from expost.scorer.tokenization import Window
from support import tiny


@pytest.mark.parametrize("block_type", ["batched", "serial"])
def test_packed_gradients_equal_plain_transformers(tmp_path, monkeypatch, block_type):
    if block_type == "batched":
        monkeypatch.setattr(attention, "create_kernel", attention_cuda.BatchedAttention)
    # Small limits give several blocks per trie, in several padded batches.
    monkeypatch.setattr(attention_cuda, "SMALL_BATCH_CELLS", 1)
    monkeypatch.setattr(attention_cuda, "BLOCK_TOKENS", 16)
    head_counts = {"num_attention_heads": 4, "num_key_value_heads": 2}
    head = "AutoModelForSequenceClassification"
    directory = tiny.save_causal_model(tmp_path, head=head, initializer_range=0.2, **head_counts)
    plain = AutoModelForSequenceClassification.from_pretrained(
        directory, attn_implementation="eager"
    )
    packed = AutoModelForSequenceClassification.from_pretrained(directory)
    windows = []
    for prompt_length in (3, 40, 110):
        prompt = torch.randint(1, 200, (prompt_length,)).tolist()
        for completion_length in (1, 7, 30):
            completion = torch.randint(1, 200, (completion_length,)).tolist()
            windows.append(Window(prompt + completion, prompt_length))
    loss_weights = torch.randn(len(windows), plain.config.num_labels)

    plain_logits = torch.cat([plain(torch.tensor([window.ids])).logits for window in windows])
    (plain_logits * loss_weights).sum().backward()
    (ScorerModel(packed, True, None)(windows).final * loss_weights).sum().backward()

    for name, parameter in plain.named_parameters():
        scale = parameter.grad.abs().max().item()
        assert scale > 0, name
        actual = packed.get_parameter(name).grad
        torch.testing.assert_close(actual, parameter.grad, atol=1e-4 * scale, rtol=0)


@pytest.mark.parametrize(
    "target",
    [
        "expost.scorer.model.attention_cpu.SerialAttention.attend",
        "expost.scorer.model.scorer_model.pack_windows",
    ],
)
@pytest.mark.parametrize("error_type", [TypeError, ValueError, RuntimeError])
def test_an_error_in_expost_packing_code_propagates(
    causal_backbone, monkeypatch, target, error_type
):
    monkeypatch.setattr(target, Mock(side_effect=error_type("defect")))
    with pytest.raises(error_type, match="defect"):
        create_backbone(str(causal_backbone), ["label"], None, torch.float32)


def test_a_model_that_drops_attention_arguments_is_not_packed(causal_backbone, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaAttention

    original_forward = LlamaAttention.forward

    def forward_without_packed_batch(self, *arguments, packed_batch=None, **keywords):
        return original_forward(self, *arguments, **keywords)

    monkeypatch.setattr(LlamaAttention, "forward", forward_without_packed_batch)
    assert not create_backbone(str(causal_backbone), ["label"], None, torch.float32).network.packed
