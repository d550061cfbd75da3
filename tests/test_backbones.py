"""Modern backbones: those that can't be packed, vision towers, and reward models' chat formats."""

from importlib.resources import files

import numpy as np
import pytest
import torch
import transformers

import expost
from expost import Scorer, TrainConfig
from expost.scorer.template import Template, build_chat_template
from expost.scorer.tokenization import Renderer
from expost.scorer.training.optimizer import get_layers, select_trainable_parameters
from support import tiny

UNPACKED_MODELS = {
    "gemma3_text": {"head_dim": 32, "sliding_window": 16},
    "qwen3_5_text": {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}


@pytest.mark.parametrize("model_type", UNPACKED_MODELS)
def test_a_backbone_that_is_not_packed_learns_prefix_scores(tmp_path, model_type):
    backbone = tiny.save_causal_model(tmp_path / "model", model_type, **UNPACKED_MODELS[model_type])
    summary = tiny.train(tiny.make_labelled_rows(80), tmp_path / "out", backbone, epochs=3)
    scorer = Scorer.load(tmp_path / "out", "float32")
    assert not scorer.manifest.packed and scorer.scores_prefixes
    prefixes = [("question 1", "right"), ("question 1", "wrong")]
    right, wrong = scorer.score_many(prefixes, finished=[False, False])[:, 0]
    assert right > 0.8 and wrong < 0.2
    assert summary["true"].prefixes[1].auc > 0.95


def test_raising_max_length_past_a_sliding_window_keeps_prefix_scores(tmp_path):
    backbone = tiny.save_causal_model(tmp_path / "model", "mistral", sliding_window=64)
    tiny.train(tiny.make_labelled_rows(20), tmp_path / "short", backbone, epochs=1, max_length=64)
    assert Scorer.load(tmp_path / "short").manifest.packed
    rows = tiny.make_labelled_rows(20, seed=1)
    expost.calibrate(tmp_path / "short", rows, tmp_path / "long", max_length=256)
    scorer = Scorer.load(tmp_path / "long")
    assert not scorer.manifest.packed and scorer.scores_prefixes


def build_multimodal_config(vocab_size):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text_sizes = {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 256}
    return transformers.Gemma3Config(
        text_config=sizes | text_sizes | {"num_hidden_layers": 2, "vocab_size": vocab_size},
        vision_config=sizes | {"num_hidden_layers": 3, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_only_the_text_model_is_frozen_by_share_and_trained(lora_rank):
    model = transformers.AutoModelForSequenceClassification.from_config(build_multimodal_config(9))
    assert get_layers(model) is model.model.language_model.layers
    select_trainable_parameters(model, TrainConfig(frozen_share=0.5, lora_rank=lora_rank))
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert all("language_model" in name or name == "score.weight" for name in names)
    assert any("layers.1." in name for name in names)
    assert not any("layers.0." in name for name in names)


def test_a_multimodal_backbone_trains_and_loads(tmp_path):
    tokenizer = tiny.make_chat_tokenizer()
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(build_multimodal_config(len(tokenizer)))
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    tiny.train(
        tiny.make_labelled_rows(20), tmp_path / "out", tmp_path / "model", epochs=1, lora_rank=2
    )
    scores = Scorer.load(tmp_path / "out").score_many([("question", tiny.GOOD)])
    assert scores.shape == (1, 2) and np.isfinite(scores).all()


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def assert_rendering_equals_chat_template(template_name, dialogue):
    tokenizer = tiny.make_chat_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(["<think>", "</think>"])
    path = files("trl") / "chat_templates" / f"{template_name}.jinja"
    tokenizer.chat_template = path.read_text()
    stored = Template.model_validate_json(build_chat_template(tokenizer).model_dump_json())
    renderer = Renderer(tokenizer.backend_tokenizer, stored, 2048)
    (rendered,) = renderer.render([(dialogue[:-1], dialogue[-1:])])
    expected = tokenizer.apply_chat_template(dialogue, tokenize=False)
    assert tokenizer.decode(rendered.windows[0].ids) == expected


@pytest.mark.parametrize("template_name", ["qwen3", "qwen2_5", "gemma3", "llama3", "llama3_1"])
@pytest.mark.parametrize("first_index", [0, 1, 3], ids=["system", "two_turns", "one_turn"])
def test_a_reward_model_reads_its_own_chat_format(template_name, first_index):
    roles = ["system", "user", "assistant", "user", "assistant"]
    dialogue = [make_message(role, f"\n {role} text \n") for role in roles]
    assert_rendering_equals_chat_template(template_name, dialogue[first_index:])


@pytest.mark.parametrize(
    "answer",
    [
        make_message("assistant", "right", reasoning_content="\nwell so\n"),
        make_message("assistant", "<think>\nwell so\n</think>\n\nright"),
        make_message("assistant", "well so</think>right"),
    ],
    ids=["field", "tags", "closing_tag"],
)
def test_reasoning_goes_into_the_think_block(answer):
    assert_rendering_equals_chat_template("qwen3", [make_message("user", "question"), answer])
