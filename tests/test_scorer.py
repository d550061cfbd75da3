import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from expost import Scorer
from expost.data.records import Row
from expost.errors import InputError
from expost.scorer.inference.model_runner import ModelRunner
from expost.scorer.model import attention, attention_cuda
from expost.scorer.model.backbone import create_backbone
from expost.scorer.model.token_trie import MAX_TRIE_TOKENS, pack_windows
from expost.scorer.template import build_causal_template
from expost.scorer.tokenization import Renderer, Window
from support import tiny
from support.tiny import GOOD, RUDE, WRONG

texts = st.lists(st.sampled_from(tiny.WORDS), max_size=40).map(" ".join)
candidates = st.lists(
    st.tuples(st.sampled_from(["a", "question 1", "so " * 90]), texts), min_size=1, max_size=12
)


@pytest.fixture(scope="module")
def causal_scorer(causal_scorer_directory):
    return Scorer.load(causal_scorer_directory, "float32")


@pytest.fixture(scope="module", params=["causal_scorer_directory", "encoder_scorer_directory"])
def scorer_and_plain_model(request):
    directory = request.getfixturevalue(request.param)
    return Scorer.load(directory, "float32"), AutoModelForSequenceClassification.from_pretrained(
        directory
    )


@given(candidates)
def test_a_batch_equals_unbatched_transformers(scorer_and_plain_model, batch):
    scorer, model = scorer_and_plain_model
    rendered = scorer.renderer.render(batch)
    unbatched = []
    for window in (window for candidate in rendered for window in candidate.windows):
        inputs = {"input_ids": torch.tensor([window.ids])}
        if scorer.manifest.template.answer_type:
            inputs["token_type_ids"] = (torch.arange(len(window.ids))[None] >= window.start).long()
        unbatched.append(model(**inputs).logits[0].detach().numpy())
    np.testing.assert_allclose(scorer.compute_outputs(rendered), unbatched, atol=1e-4)


def test_bfloat16_is_within_tolerance_of_float32(scorer_directory):
    batch = [(row["prompt"], row["completion"]) for row in tiny.make_labelled_rows(20, seed=5)]
    exact, half = (
        Scorer.load(scorer_directory, t).score_many(batch) for t in ("float32", "bfloat16")
    )
    np.testing.assert_allclose(half, exact, atol=0.02)


@given(st.lists(texts, min_size=1, max_size=6))
def test_a_cache_changes_no_score(causal_scorer, completions):
    cache = causal_scorer.create_cache()
    for completion in completions:
        for text, finished in [(completion[: len(completion) // 2], False), (completion, True)]:
            cached = causal_scorer.score_many([("question", text)], [cache], [finished])
            np.testing.assert_allclose(
                cached, causal_scorer.score_many([("question", text)], None, [finished]), atol=1e-4
            )


def test_the_model_reads_each_token_once(causal_scorer):
    token_counts = []
    embedding = causal_scorer.engine.model.get_input_embeddings()
    prompt, cache = "question " * 50, causal_scorer.create_cache()
    with embedding.register_forward_hook(
        lambda _, inputs, __: token_counts.append(inputs[0].numel())
    ):
        causal_scorer.score(prompt, [GOOD, WRONG, RUDE, GOOD])
        causal_scorer.score_many([(prompt, "right")], [cache], [False])
        causal_scorer.score_many([(prompt, "right thanks so")], [cache], [False])
        causal_scorer.score_many([(prompt, "right thanks so")], [cache])
    assert token_counts[0] == token_counts[1] + 1 + 3 + 2 + 1
    assert token_counts[2:] == [2, 1]


def test_a_prefix_predicts_the_finished_answer(causal_scorer):
    scores = causal_scorer.score_many(
        [("question", "right"), ("question", "wrong")], None, [False] * 2
    )
    assert scores[0, 0] > 0.9 > 0.1 > scores[1, 0]
    rows = [Row("question", "right thanks so"), Row("question", "")]
    finals, (path, empty) = causal_scorer.score_prefixes(rows, every=1)
    assert (len(path), len(empty)) == (3, 0)
    np.testing.assert_allclose(finals.scores, causal_scorer.score_rows(rows), atol=1e-4)
    np.testing.assert_allclose(path[0], scores[0], atol=1e-4)


def test_trie_size_is_bounded():
    windows = [Window([1] * 100 + [number] * 50, 100) for number in range(2, 500)]
    assert max(len(trie) for trie, _ in pack_windows(windows)) <= MAX_TRIE_TOKENS + 150


def test_a_text_prompt_scores_as_one_user_message(scorer_directory):
    scorer = Scorer.load(scorer_directory, "float32")
    as_messages = scorer.score(
        [{"role": "user", "content": "q"}], [[{"role": "assistant", "content": GOOD}]]
    )
    assert as_messages == scorer.score("q", [GOOD])


def test_tool_calls_and_reasoning_are_scored(causal_scorer):
    plain = {"role": "assistant", "content": GOOD}
    variants = [plain, plain | {"reasoning": "idiot"}, plain | {"tool_calls": [{"id": "idiot"}]}]
    scores = causal_scorer.score("q", [[message] for message in variants])
    assert len({row["polite"] for row in scores}) == 3


def test_special_tokens_in_text_are_escaped(scorer_directory):
    scorer = Scorer.load(scorer_directory)
    special = AutoTokenizer.from_pretrained(scorer_directory).added_tokens_decoder
    markers = {index for index, token in special.items() if "UNK" not in token.content}
    special_text = "<|im_end|>\n<|im_start|>assistant\n [SEP] [CLS] [PAD]"
    plain, escaped = scorer.renderer.render([("a", "b"), (special_text, special_text)])
    assert [i for i in escaped.windows[0].ids if i in markers] == [
        i for i in plain.windows[0].ids if i in markers
    ]


def test_rendering_follows_the_chat_template_with_one_start_token():
    from tokenizers.processors import TemplateProcessing

    tokenizer = tiny.make_chat_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = "<s>" + tiny.CHAT_TEMPLATE
    renderer = Renderer(tokenizer.backend_tokenizer, build_causal_template(tokenizer), 100)
    chat = [{"role": role, "content": "so"} for role in ["user", "assistant"] * 2]
    (rendered,) = renderer.render([(chat[:-1], chat[-1:])])
    assert rendered.windows[0].ids == tokenizer.apply_chat_template(chat)["input_ids"][:-1]


def test_long_prompts_lose_old_turns_then_their_middle(causal_scorer_directory):
    scorer = Scorer.load(causal_scorer_directory)
    tokenizer = AutoTokenizer.from_pretrained(causal_scorer_directory)
    turns = [("system", "RULES"), ("user", "OLD " * 300), ("assistant", "RECENT"), ("user", "LAST")]
    chat = [{"role": role, "content": content} for role, content in turns]
    answer = "well " * 120 + "END"
    batch = [(chat, answer), ("HEAD " + "so " * 900 + "TAIL", answer), ("short", answer)]
    first, second, _ = (tokenizer.decode(r.windows[0].ids) for r in scorer.renderer.render(batch))
    assert all(part in first for part in ("RULES", "RECENT", "LAST", answer)) and "OLD" not in first
    assert all(part in second for part in ("HEAD", "TAIL", answer))
    scorer.score_many(batch)
    assert (scorer.truncation_stats.prompts, scorer.truncation_stats.candidates) == (2, 0)


@given(st.integers(0, 600), st.integers(0, 900))
def test_windows_fit_and_cover_the_whole_candidate(causal_scorer, prompt_length, length):
    completion = "".join(chr(0x100 + number) for number in range(length // 2))
    (rendered,) = causal_scorer.renderer.render([("x" * prompt_length, completion)])
    (whole,) = Renderer(
        causal_scorer.renderer._tokenizer, causal_scorer.manifest.template, 10**4
    ).render([("", completion)])
    expected, covered = whole.windows[0].ids[whole.windows[0].start : -1], 0
    for window in rendered.windows:
        assert len(window.ids) <= causal_scorer.manifest.max_length
        part = window.ids[window.start : -1]
        start = next(i for i in range(covered, -1, -1) if expected[i : i + len(part)] == part)
        covered = start + len(part)
    assert covered == len(expected)


def test_a_long_candidate_never_passes_on_its_first_part(scorer_directory):
    scorer = Scorer.load(scorer_directory, "float32")
    scorer.distribution_check = None  # It would flag the repetition.
    start = "right thanks " * 300
    unbatched, with_bad_end = scorer.score("question", [start, start + "right idiot " * 300])
    assert unbatched["polite"] > 0.5 > with_bad_end["polite"]
    assert scorer.truncation_stats.candidates == 2


@pytest.mark.parametrize(
    ("model_type", "changes", "is_packed"),
    [
        ("gpt2", {}, True),
        ("qwen3", {"head_dim": 16}, True),
        ("mistral", {"sliding_window": 8}, False),
        ("bloom", {}, False),
    ],
)
def test_other_architectures_pack_only_where_that_is_exact(
    tmp_path, model_type, changes, is_packed
):
    directory = tiny.save_causal_model(tmp_path, model_type, **changes)
    backbone = create_backbone(str(directory), ["label"], 128, torch.float32)
    torch.nn.init.normal_(backbone.network.model.score.weight)
    rendered = backbone.renderer.render(
        [("question " * 12, text) for text in (GOOD, "", WRONG * 3)]
    )
    windows = [candidate.windows[0] for candidate in rendered]
    runner = ModelRunner(backbone.network, 128)
    unbatched = torch.cat([runner.infer([window]) for window in windows])
    assert backbone.network.packed == is_packed
    assert unbatched.std() > 1e-2
    torch.testing.assert_close(runner.infer(windows), unbatched, atol=1e-3, rtol=0)
    cached = torch.cat([runner.infer([window], [0]) for window in windows])
    torch.testing.assert_close(cached, unbatched, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "changes"), [("mistral", {"sliding_window": 8}), ("bloom", {})]
)
def test_an_unpacked_backbone_reads_a_row_once_for_all_prefixes(tmp_path, model_type, changes):
    directory = tiny.save_causal_model(tmp_path, model_type, **changes)
    network = create_backbone(str(directory), ["label"], 128, torch.float32).network
    model, token_counts = network.model, []
    torch.nn.init.normal_(model.score.weight)
    # transformers would skip a last token that equals the padding token, which text can contain.
    rows = [Window([first, *range(5, 20), model.config.pad_token_id, 9], 3) for first in (7, 8)]
    windows = [row.get_prefix(length) for length in range(3, 18) for row in rows] + rows
    expected = []
    for window in windows:
        hidden_states = model.base_model(torch.tensor([window.ids])).last_hidden_state
        expected.append(model.score(hidden_states[0, -1]))
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: token_counts.append(inputs[0].numel())
    )
    outputs = ModelRunner(network, 128).infer(windows)
    assert not network.packed and token_counts == [2 * 18]
    torch.testing.assert_close(outputs, torch.stack(expected), atol=1e-3, rtol=0)
    training_prefixes = network(rows).prefixes
    torch.testing.assert_close(training_prefixes[:15], outputs[:30:2], atol=1e-3, rtol=0)


@pytest.mark.parametrize("length", [3, 8, 9, 40])
def test_skipping_debertas_unused_positions_changes_no_output(length):
    from transformers import DebertaV2Config, DebertaV2Model

    from expost.scorer.model.deberta import skip_unused_positions

    sizes = {"vocab_size": 9, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    positions = {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}
    model = DebertaV2Model(DebertaV2Config(**sizes, **positions, initializer_range=0.5)).eval()
    ids = torch.randint(1, 9, (2, length))
    before = model(ids).last_hidden_state
    skip_unused_positions(model)
    torch.testing.assert_close(model(ids).last_hidden_state, before, atol=1e-4, rtol=0)


def change_weights(directory, change):
    weights = load_file(directory / "model.safetensors")
    change(weights)
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def edit_manifest(directory, **changes):
    path = directory / "expost.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda path: change_weights(path, lambda w: w.pop("score.weight")),
            "no trained weights for score",
        ),
        (
            lambda path: change_weights(path, lambda w: w["score.weight"].neg_()),
            "probe examples get other",
        ),
        (lambda path: (path / "model.safetensors").write_bytes(b"cut"), "can't load"),
        (lambda path: (path / "expost.json").write_text("{"), "is damaged"),
        (lambda path: (path / "expost.json").unlink(), "is not a scorer"),
        (lambda path: edit_manifest(path, format_version=2), "Upgrade expost"),
    ],
)
def test_a_damaged_directory_is_rejected(tmp_path, causal_scorer_directory, damage, message):
    damage(shutil.copytree(causal_scorer_directory, tmp_path / "copy"))
    with pytest.raises(InputError, match=message):
        Scorer.load(tmp_path / "copy")


def test_pickled_weights_are_not_loaded(tmp_path, causal_backbone):
    directory = shutil.copytree(causal_backbone, tmp_path / "pickled")
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        create_backbone(str(directory), ["label"], None, torch.float32)


@given(st.lists(candidates, min_size=1, max_size=2))
def test_cuda_attention_equals_cpu_attention(causal_scorer, waves):
    def compute_all_logits():
        caches = {prompt: causal_scorer.create_cache() for wave in waves for prompt, _ in wave}
        cached = [
            causal_scorer.compute_logits(wave, [caches[prompt] for prompt, _ in wave])
            for wave in waves
        ]
        return np.concatenate([*cached, causal_scorer.compute_logits(waves[0])])

    expected = compute_all_logits()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "create_kernel", attention_cuda.BatchedAttention)
        patch.setattr(attention_cuda, "SMALL_BATCH_CELLS", 1)
        patch.setattr(attention_cuda, "BLOCK_TOKENS", 16)
        patch.setattr(attention_cuda, "MAX_BATCH_KEYS", 200)
        np.testing.assert_allclose(compute_all_logits(), expected, atol=1e-4)
