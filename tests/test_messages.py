"""A message's text, and the fields of a reply that reach the client."""

import json
import re

import pytest

from expost.data.messages import get_completion_text, get_message_text, get_turns, has_answer
from expost.generator.backends.openai.allowlist import filter_completion, filter_logprobs

ANSWER = {"role": "assistant", "content": "Paris"}
THINKING = {"type": "thinking", "thinking": "Recall.", "signature": "c2ln"}
TEXT_PART = {"type": "text", "text": "Paris"}


def make_call(arguments, **fields):
    function = {"name": "send", "arguments": arguments}
    call = {"id": "c1", "type": "function", "function": function, **fields}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def test_metadata_does_not_change_the_text():
    message = ANSWER | {"provider_specific_fields": {"refusal": None}, "tool_call_id": "c1"}
    assert get_turns([message]) == (("assistant", "Paris"),)
    assert filter_completion(message) == "Paris"


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Recall."},
        {"reasoning": "Recall.", "reasoning_content": "Recall.", "thinking_blocks": [THINKING]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Recall.", "id": "r1"}]},
        {"content": [THINKING, TEXT_PART]},
        {"content": [{"type": "thinking", "thinking": [{"text": "Recall."}]}, TEXT_PART]},
    ],
)
def test_all_forms_of_reasoning_give_the_same_text(fields):
    expected = get_message_text(ANSWER | {"reasoning": "Recall."})
    assert "Recall." in expected
    assert get_message_text(ANSWER | fields) == expected
    assert get_completion_text(filter_completion(ANSWER | fields)) == expected


def test_all_forms_of_a_tool_call_give_the_same_text():
    forms = [
        make_call('{ "to": "\\u00e9 b" }'),
        make_call({"to": "é b"}, id="c2", extra_content={"google": {"thought_signature": "x"}}),
        {"function_call": {"name": "send", "arguments": '{"to":"é b"}'}},
        {"tool_calls": [{"custom": {"name": "send", "input": '{"to":"é b"}'}}]},
    ]
    for form in forms:
        assert get_message_text(form) == 'tool call: send {"to":"é b"}'
        assert get_completion_text(filter_completion(form)) == get_message_text(form)


@pytest.mark.parametrize(
    "arguments",
    [
        r'{"body":"Hello\nSECRET"}',
        r'{"body":"\u0053ECRET \ud800"}',
        r'{"body":"\tSECRET","body":"fine"}',
        r'{"body":"Hello\nSECRET',
        "[" * 200_000 + r'"\nSECRET"' + "]" * 200_000,
    ],
    ids=["newline", "unicode", "duplicate", "invalid", "nested"],
)
def test_encoding_does_not_hide_argument_text(arguments):
    assert re.search(rb"\bSECRET\b", get_message_text(make_call(arguments)).encode())


def test_only_scored_text_ids_and_signatures_are_returned():
    signature = {"google": {"thought_signature": "c2ln"}}
    message = make_call("{}", note="LEAK", extra_content=signature | {"note": "LEAK"})
    message["tool_calls"][0]["function"]["note"] = "LEAK"
    message["content"] = [THINKING | {"id": "a LEAK"}, TEXT_PART | {"note": "LEAK"}]
    (filtered,) = filter_completion(message | {"annotations": ["LEAK"]})
    assert "LEAK" not in json.dumps(filtered)
    assert filtered["tool_calls"] == make_call("{}", extra_content=signature)["tool_calls"]
    assert filtered["thinking_blocks"] == [THINKING]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["LEAK", "Par", "is", "LEAK"], ["Par", "is"]),
        (["Par", "isLEAK"], ["Par"]),
        (["LEAK"], []),
    ],
)
def test_logprobs_cover_only_scored_text(tokens, expected):
    entries = [{"token": token, "logprob": -1, "top_logprobs": ["LEAK"]} for token in tokens]
    filtered = filter_logprobs({"content": entries, "note": "LEAK"}, "Paris")
    assert [entry["token"] for entry in filtered["content"]] == expected
    assert "LEAK" not in json.dumps(filtered)


def test_a_reasoning_only_reply_has_no_answer():
    for message in ({"reasoning_content": "x", "content": "\n"}, {"content": [THINKING]}):
        assert not has_answer([message])
        assert has_answer([message | {"refusal": "No."}]) and has_answer([message | make_call("")])
    assert has_answer("")
