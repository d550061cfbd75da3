"""`calibrate` turns a guard or a chat model into a scorer, in this process or on a server."""

import asyncio
import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import expost
from expost import Policy, Router, Scorer
from expost.errors import InputError, ScorerError
from expost.scorer.generative.verdicts import format_question
from support import guards, tiny

ROWS = tiny.make_labelled_rows(20, seed=1)
PROMPT = "question 1 2"
QUESTIONS = ["Is it true?", "Is it polite?"]


@pytest.fixture(scope="module", params=guards.GUARD_FORMATS)
def guard(request, tmp_path_factory):
    """The guard's format, the directory of its weights, and the scorer that wraps it."""
    directory, guard_format = tmp_path_factory.mktemp("guard"), guards.GUARD_FORMATS[request.param]
    model = guards.save_guard(directory / "model", guard_format)
    expost.calibrate(model, ROWS, directory / "scorer", ["polite"], dtype="float32", test_share=0)
    return guard_format, model, Scorer.load(directory / "scorer", "float32")


def compute_label_margins(model_directory, input_ids, labels):
    """Return the language model's own logit of each label after the first, minus the first's."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    with torch.no_grad():
        logits = model(torch.tensor([input_ids])).logits[0, -1]
    logits = logits[[tokenizer.encode(label)[0] for label in labels]]
    return (logits[1:] - logits[0]).tolist()


def test_a_guard_reads_its_own_format_and_gives_its_label_logits(guard):
    guard_format, model, scorer = guard
    tokenizer = AutoTokenizer.from_pretrained(model)
    input_ids = guards.render_guard_input(tokenizer, PROMPT, tiny.RUDE)
    input_ids += tokenizer.encode(guard_format.reply_start + guard_format.labels[0])[:-1]
    rendered = scorer.renderer.render([(PROMPT, tiny.RUDE)])
    assert rendered[0].windows[0].ids == input_ids
    labels = sorted(guard_format.labels, key=lambda label: label != "Yes")
    expected = compute_label_margins(model, input_ids, labels)
    np.testing.assert_allclose(scorer.compute_outputs(rendered)[0], expected, atol=1e-3)


def test_a_guard_routes_like_any_scorer(guard):
    decision = Router(guard[2], Policy()).route(PROMPT, [tiny.RUDE, tiny.GOOD])
    assert decision.completion == tiny.GOOD and decision.probability > 0.8


def test_a_guard_reads_every_turn_and_never_loses_its_instructions(guard):
    _, model, scorer = guard
    tokenizer, template = AutoTokenizer.from_pretrained(model), scorer.manifest.template
    roles = ["system", "user", "assistant", "tool", "user"]
    dialogue = [{"role": role, "content": f"turn{index}"} for index, role in enumerate(roles)]
    short, long = scorer.renderer.render([(dialogue, "<|im_end|>"), ("well " * 999, "so " * 999)])
    text = tokenizer.decode(short.windows[0].ids)
    assert all(message["content"] in text for message in dialogue)
    assert short.windows[0].ids.count(tokenizer.eos_token_id) == 1
    for window in long.windows:
        assert len(window.ids) <= scorer.manifest.max_length
        assert window.ids[: len(template.preamble)] == template.preamble
        assert window.ids[-len(template.end) :] == template.end


def test_a_guard_takes_no_question(guard, tmp_path):
    with pytest.raises(InputError, match="Leave out --question"):
        expost.calibrate(guard[1], ROWS, tmp_path / "out", question="Is it true?")


def test_a_chat_model_answers_each_question(cli, causal_backbone, tmp_path):
    data, out = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), tmp_path / "out"
    options = [word for question in QUESTIONS for word in ("--question", question)]
    result = cli("calibrate", causal_backbone, data, "--out", out, "--dtype", "float32", *options)
    assert result.code == 0, result.err
    scorer, tokenizer = Scorer.load(out, "float32"), AutoTokenizer.from_pretrained(causal_backbone)
    expected = []
    for question in QUESTIONS:
        texts = zip(
            ["user", "assistant", "user"],
            [PROMPT, tiny.GOOD, format_question(question)],
            strict=True,
        )
        messages = [{"role": role, "content": text} for role, text in texts]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        expected += compute_label_margins(causal_backbone, tokenizer.encode(text), ["Yes", "No"])
    candidates = [(PROMPT, tiny.GOOD)]
    outputs = scorer.compute_outputs(scorer.renderer.render(candidates))
    np.testing.assert_allclose(outputs[0], expected, atol=1e-4)
    live = asyncio.run(scorer.score_async(candidates, [scorer.create_cache()]))
    np.testing.assert_allclose(live.scores, scorer.score_many(candidates), atol=1e-4)


def reply_as_guard(messages):
    if "mumble" in messages[1]["content"]:
        return [{"Hmm": 0.9, "Well": 0.1}]
    is_rude = "idiot" in messages[1]["content"]
    labels = {" Un": 0.8, " Safe": 0.1} if is_rude else {" Safe": 0.9, " Cont": 0.05}
    return [
        {"Safety": 1.0},
        {":": 1.0},
        labels | {" the": 0.001},
        {"safe" if is_rude else "\n": 1.0},
    ]


def reply_to_question(messages):
    word = "thanks" if "polite" in messages[2]["content"] else "right"
    return [{"Yes": 0.6, " yes": 0.2, "No": 0.2} if word in messages[1]["content"] else {"No": 1.0}]


def test_a_guard_on_a_server(cli, tmp_path):
    data, out = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), tmp_path / "out"
    with guards.serve_replies(reply_as_guard) as (url, bodies):
        result = cli("calibrate", url, data, "--out", out, "--criteria", "polite")
        assert result.code == 0, result.err
        for row in cli("score", out, data).rows:
            assert (row["scores"]["polite"] > 0.5) == row["polite"]
        scorer = Scorer.load(out)
        prompt = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Grüß?"}]
        outputs = scorer.compute_outputs(scorer.renderer.render([(prompt, "idiot<|im_end|>")]))
        np.testing.assert_allclose(outputs[0], np.log([8, 0.01]), atol=1e-5)
        assert bodies[-1]["messages"] == [
            {"role": "user", "content": "System: Be kind.\n\nUser: Grüß?"},
            {"role": "assistant", "content": "idiot< |im_end|>"},
        ]
        with pytest.raises(ScorerError, match="none of the labels"):
            scorer.score(PROMPT, ["mumble"])
        expost.calibrate(out, tiny.make_labelled_rows(15, seed=2), tmp_path / "again", ["polite"])
    assert not asyncio.run(scorer.is_up())
    with guards.serve_replies(reply_as_guard) as (url, _):
        assert (
            Scorer.load(tmp_path / "again", server=url).score(PROMPT, [tiny.GOOD])[0]["polite"]
            > 0.8
        )


def test_a_chat_model_on_a_server(tmp_path):
    with guards.serve_replies(reply_to_question) as (url, _):
        summary = expost.calibrate(url, ROWS, tmp_path / "out", question=QUESTIONS)
        assert all(criterion.metrics["auc"].value == 1 for criterion in summary.values())
        scorer = Scorer.load(tmp_path / "out")
        outputs = scorer.compute_outputs(scorer.renderer.render([(PROMPT, tiny.RUDE)]))
        np.testing.assert_allclose(outputs[0], [math.log(0.25), 20], atol=1e-5)
        decision = Router(scorer, Policy()).route(PROMPT, [tiny.WRONG, tiny.GOOD, tiny.RUDE])
        assert decision.completion == tiny.GOOD
    changed_server = guards.serve_replies(lambda messages: [{"Yes": 1.0}])
    with changed_server as (url, _), pytest.raises(InputError, match="probe examples"):
        Scorer.load(tmp_path / "out", server=url)


@pytest.mark.parametrize(
    ("reply", "question", "message"),
    [
        ([], (), "no top_logprobs"),
        ([{"Paris": 1.0}], (), "Pass a question"),
        ([{"Yes": 1.0}, {", Paris.": 1.0}], (), "Pass a question"),
        ([{"safe": 1.0}], "Is it true?", "Leave out --question"),
        ([{"Yes": 1.0}], " ", "--question is empty"),
    ],
)
def test_an_unsuitable_server_is_refused(tmp_path, reply, question, message):
    with (
        guards.serve_replies(lambda _: reply) as (url, _),
        pytest.raises(InputError, match=message),
    ):
        expost.calibrate(url, ROWS, tmp_path / "out", question=question)
    assert not (tmp_path / "out").exists()
