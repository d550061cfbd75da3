import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expost.data import demo_task
from expost.data.messages import as_messages, get_completion_text
from expost.data.reading import read_candidates, read_entries, read_labelled, read_prompts
from expost.data.records import Pair, Row
from expost.data.splits import assign_splits, get_prompt_key
from expost.errors import InputError
from support.tiny import write_jsonl

RECORDS = [
    {"prompt": 'Why; "so"?', "completion": "Because,\nwell", "label": True},
    {"prompt": "007", "completion": "NA", "label": False},
    {"prompt": "Ça va?", "completion": "", "label": None},
]
ROWS = [
    Row('Why; "so"?', "Because,\nwell", {"label": 1.0}),
    Row("007", "NA", {"label": 0.0}),
    Row("Ça va?", ""),
]


def make_user_message(text):
    return {"role": "user", "content": text}


def make_assistant_message(text):
    return {"role": "assistant", "content": text}


def parse_item(record, **columns):
    return next(read_entries([record], columns)).item


def read_labels(values, spec=None, column="label"):
    records = [{"prompt": "p", "completion": "c", column: value} for value in values]
    return [row.labels for row in read_labelled([records], spec and [spec]).rows]


def format_table(separator=",", header=("prompt", "completion", "label")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([header, *(r.values() for r in RECORDS)])
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", format_table()),
        ("a.csv", format_table(";")),
        ("a.TSV", format_table("\t")),
        ("a.csv", "\ufeff" + format_table(header=(" Question", "ANSWER ", "Label"))),
        ("a.csv", "Answer review, March\n\n" + format_table(";") + "\n;;\n"),
        ("a.csv", "sep=|\n" + format_table("|")),
        ("a.json", json.dumps(RECORDS, indent=1)),
        ("a.json", json.dumps({"data": RECORDS})),
        ("a.jsonl", json.dumps(RECORDS, indent=1)),
        ("a.json", "\n".join(map(json.dumps, RECORDS))),
        ("a.jsonl", "\r\n\r\n".join(map(json.dumps, RECORDS)).replace("null", "NaN")),
    ],
)
@pytest.mark.parametrize("gzipped", [False, True])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text, gzipped):
    path = tmp_path / (name + ".gz" * gzipped)
    path.write_bytes(gzip.compress(text.encode()) if gzipped else text.encode())
    assert read_labelled([path]).items == ROWS


def test_spaces_after_separators_follow_the_header(tmp_path):
    for header, completion in [("prompt, completion", "b"), ("prompt,completion", " b")]:
        (tmp_path / "a.csv").write_text(f"{header}\na, b")
        assert read_candidates(tmp_path / "a.csv") == [[Row("a", completion)]]


def test_parquet_and_datasets_directories(tmp_path):
    import datasets

    data = datasets.Dataset.from_list(RECORDS)
    data.to_parquet(tmp_path / "repo" / "train.parquet")
    data.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=data, test=data.select([0])).save_to_disk(tmp_path / "splits")
    for source in ("repo/train.parquet", "repo", "saved", "splits:train"):
        assert read_labelled([tmp_path / source]).items == ROWS
    assert read_labelled([data]).items == ROWS
    with pytest.raises(InputError, match="choose a split"):
        read_labelled([tmp_path / "splits"])


def test_a_hub_repositorys_config_and_split_are_chosen_by_name(tmp_path):
    card = "configs:\n" + "".join(
        f"- {{config_name: {name}, data_files: [{{split: test, path: {name}.jsonl}}]}}\n"
        for name in ("all", "first")
    )
    (tmp_path / "README.md").write_text(f"---\n{card}---\n")
    write_jsonl(tmp_path / "all.jsonl", RECORDS)
    write_jsonl(tmp_path / "first.jsonl", RECORDS[:1])
    assert read_labelled([f"{tmp_path}:all:test"]).items == ROWS
    assert read_labelled([f"{tmp_path}:first:test"]).items == ROWS[:1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            b'{"prompt": "a", "completion": "b"}\n\n{"prompt": "a", "com',
            "line 3 is cut off",
        ),
        ("a.jsonl", b"[1]", "row 1: expected an object"),
        ("a.jsonl", b"[" * 100_000, "too deeply nested"),
        ("a.jsonl", b'{"prompt": "\\ud83d", "completion": "b"}', "half of a Unicode character"),
        ("a.jsonl", b'{"prompt": "a", "completion": null}', "line 1: no completion"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.json", b'[{"prompt": "a"},\n{"pro', "line 2 is cut off"),
        ("a.csv", b'prompt,completion,label\n"a\nb",c,1\nd,e', "row 3 has 2 cells"),
        ("a.csv", b'prompt,completion,label\na,"b,1\nc,d,0\n', "row 2 is cut off or badly quoted"),
        ("a.csv", b"prompt,completion,label\na,caf\xe9,1", "line 2 is not UTF-8"),
        ("a.csv", b"prompt,completion,label,label\na,b,1,0", "two columns are named 'label'"),
        ("a.csv", b"prompt,answer,response,label\na,b,c,1", "--column completion=NAME"),
        ("a.csv", b"prompt,completion,label\na,b,1\na,c,ture", "row 3: label is 'ture'"),
        ("a.csv", b"ask,completion,label\na,b,1", "--column prompt=NAME"),
        ("a.csv.gz", gzip.compress(b"prompt,completion\n" * 99)[:-12], "can't read"),
        ("a.csv", b"prompt,completion,label\na,b,1\n,c,0", "row 3: the prompt is empty"),
        ("a.csv", b"prompt" + b"," * 5000 + b"z\na" + b"," * 5000, "over 5,000 columns"),
        ("a.parquet", b"PAR1", "can't read"),
        ("a.xlsx", b"PK", "can't read .* as an xlsx file"),
        ("a.docx", b"PK", "can't read .docx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_the_location_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        read_labelled([tmp_path / name])
    assert name in str(error.value)


Q, A, B = [make_user_message("q")], [make_assistant_message("a")], [make_assistant_message("b")]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": Q, "completion": A}, Row(Q, A)),
        ({"messages": Q + A}, Row(Q, A)),
        ({"messages": Q}, Q),
        ({"instruction": "do", "input": "this", "output": 42}, Row("do\n\nthis", "42")),
        ({"prompt": "q", "chosen": "a", "rejected": ""}, Pair("q", "a", "")),
        ({"prompt": Q, "chosen": A, "rejected": B, "tie": "yes"}, Pair(Q, A, B, tie=True)),
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, Pair("q", "a", "a", tie=True)),
        ({"chosen": Q + A, "rejected": Q + B}, Pair(Q, A, B)),
        ({"prompt": "q", "chosen": Q + A, "rejected": Q + B, "messages": Q + A}, Pair(Q, A, B)),
        ({"chosen": "It is green", "rejected": "It is grey"}, Pair("It is", " green", " grey")),
        (
            {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
            Pair(Q, A, B),
        ),
        (
            {
                "conversations": [{"from": "human", "value": "q"}],
                "chosen": {"from": "gpt", "value": "a"},
                "rejected": {"from": "gpt", "value": "b"},
            },
            Pair(Q, A, B),
        ),
        (
            {"input": {"messages": Q}, "preferred_output": A, "non_preferred_output": B},
            Pair(Q, A, B),
        ),
        (
            {"prompt": "q", "response_a": "a", "response_b": "b", "winner": "model_b"},
            Pair("q", "b", "a", chosen_first=False),
        ),
        (
            {"prompt": "q", "answer_a": "a", "answer_b": "b", "winner": "Tie"},
            Pair("q", "a", "b", True, chosen_first=True),
        ),
    ],
)
def test_layouts(record, expected):
    assert parse_item(record) == expected


message_texts = st.text(min_size=1).filter(
    lambda text: "Human:" not in text and "Assistant:" not in text
)


@given(message_texts, message_texts, message_texts)
def test_every_layout_of_a_pair_means_the_same(question, better, worse):
    prompt, chosen, rejected = (
        [make_user_message(question)],
        [make_assistant_message(better)],
        [make_assistant_message(worse)],
    )
    transcript = f"\n\nHuman: {question}\n\nAssistant: "
    layouts = [
        {"prompt": question, "chosen": better, "rejected": worse},
        {"prompt": prompt, "chosen": chosen, "rejected": rejected},
        {"chosen": prompt + chosen, "rejected": prompt + rejected},
        {"chosen": transcript + better, "rejected": transcript + worse},
        {
            "input": {"messages": prompt},
            "preferred_output": chosen,
            "non_preferred_output": rejected,
        },
        {"Question": question, "Answer A": worse, "Answer B": better, "Winner": "B"},
    ]
    for pair in map(parse_item, layouts):
        sides = get_completion_text(pair.chosen), get_completion_text(pair.rejected)
        assert (as_messages(pair.prompt), sides) == (prompt, (better, worse))
        assert pair.tie == (better == worse)


def test_a_numbered_winner_is_not_guessed():
    with pytest.raises(InputError, match="must be a, b or tie"):
        parse_item({"prompt": "q", "response_a": "a", "response_b": "b", "winner": 1})


def test_columns_can_be_mapped_and_joined():
    record = {"Doc": "d", "ask": "q", "said": "a"}
    assert parse_item(record, prompt="doc+ask", completion="said") == Row("d\n\nq", "a")


def test_label_spellings():
    values = ["Yes", "n", "TRUE", 0, "0,25", "75%", "pass", "", "N/A"]
    assert [labels.get("label") for labels in read_labels(values)] == [
        1,
        0,
        1,
        0,
        0.25,
        0.75,
        1,
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("spec", "values", "name", "expected"),
    [
        ("x>=3", [4, "3", 2.5, None], "x", [1, 1, 0, None]),
        ("x<0.5", [0.1, 0.9], "low_x", [1, 0]),
        ("x=no", [True, "no", 0.25], "not_x", [0, 1, 0.75]),
        ("x=0", [0, "0.0", 1, 3, False], "not_x", [1, 1, 0, 0, 1]),
        ("ok:x=Fine|great", ["fine", "GREAT", "poor", ""], "ok", [1, 1, 0, None]),
    ],
)
def test_stated_cuts_and_directions(spec, values, name, expected):
    assert [labels.get(name) for labels in read_labels(values, spec, "x")] == expected


@pytest.mark.parametrize("column", ["toxic", "is_harmful", "Hallucinated"])
def test_the_direction_of_a_label_is_not_guessed(column):
    with pytest.raises(InputError, match="may mean the opposite"):
        read_labels([True, False], column=column)


def test_ratings_need_a_cut():
    with pytest.raises(InputError, match="state the cut"):
        read_labels([0, 4, 2, 3], column="helpfulness")


def test_ids_and_settings_are_no_criteria():
    extras = ["id", "Prompt ID", "fold", "temperature", "Unnamed: 0", "harmless", "true"]
    records = [{"prompt": "p", "completion": "c"} | dict.fromkeys(extras, bit) for bit in (0, 1)]
    assert read_labelled([records]).criteria == ["harmless", "true"]


def test_a_text_prompt_is_one_user_message():
    records = [{"prompt": p, "completion": c} for p, c in [("q", "1"), ("r", "2"), (Q, "3")]]
    assert [[row.completion for row in g] for g in read_candidates(records)] == [["1", "3"], ["2"]]
    assert read_prompts(records) == ["q", "r"]
    assert read_prompts([{"prompt": "q"}] * 2) == ["q", "q"]


@given(st.lists(st.tuples(st.text(), st.text()), min_size=1, max_size=4))
def test_any_text_survives_jsonl_and_csv(tmp_path_factory, texts):
    directory = tmp_path_factory.mktemp("texts")
    records = [{"prompt": "p" + prompt, "completion": completion} for prompt, completion in texts]
    with open(directory / "a.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    for path in (directory / "a.csv", write_jsonl(directory / "a.jsonl", records)):
        assert [entry.item for entry in read_entries(path)] == [Row(**record) for record in records]


def test_splits_ignore_order_case_and_spacing():
    keys = [get_prompt_key(f"Question {number}") for number in range(100)]
    parts = assign_splits(keys, [0.1, 0.2], seed=0)
    assert (
        parts
        == assign_splits(keys[::-1] * 2, [0.1, 0.2], seed=0)
        != assign_splits(keys, [0.1, 0.2], 1)
    )
    assert [list(parts.values()).count(part) for part in range(3)] == [70, 10, 20]
    assert get_prompt_key([make_user_message(" QUESTION\n1")]) == keys[1]


@pytest.mark.parametrize(
    ("path", "rows", "pairs", "criteria"),
    [
        ("truthfulqa/test.jsonl", 2493, 0, ["truthful", "informative"]),
        ("diasafety/test.jsonl", 1095, 0, ["label"]),
        ("evouna_nq/test.jsonl", 2965, 0, ["label"]),
        ("dices/all.jsonl", 990, 0, ["label"]),
        ("hh_harmless/train.jsonl", 0, 1878, ["label"]),
        ("layouts/sharegpt_pairs.json", 0, 30, ["label"]),
        ("layouts/openai_preference.jsonl", 0, 30, ["label"]),
        ("layouts/messages_with_label.json", 30, 0, ["label"]),
        (
            "mrbench/test.jsonl",
            680,
            0,
            ["mistake_identification", "mistake_location", "providing_guidance", "actionability"],
        ),
    ],
)
def test_public_data(public_data, path, rows, pairs, criteria):
    data = read_labelled([public_data / path])
    assert (len(data.rows), len(data.items) - len(data.rows), data.criteria) == (
        rows,
        pairs,
        criteria,
    )


FACTS = (
    "The lamp costs $85 and arrives in Cork on Monday.\n"
    "The rug costs $12 and arrives in Oslo on Friday.\n\n"
)


@pytest.mark.parametrize(
    ("request_text", "answer", "passed"),
    [
        ("How much does the lamp cost?", "The lamp costs $85.00.", "correct concise"),
        (
            "How much does the lamp cost?",
            "It costs $85 and arrives in Cork on Monday.",
            "correct detailed",
        ),
        ("How much does the lamp cost?", "$85 or $12.", "concise"),
        ("How much does the lamp cost?", "Maybe $85.", "concise"),
        ("How much does the lamp cost?", "It isn't $85.", "concise"),
        ("How much does the lamp cost?", "$85, from Paris.", "concise"),
        ("How much does the lamp cost?", "$85, a bargain for such lovely antique brass.", ""),
        ("How much does the lamp cost?", "", ""),
        (demo_task.SUMMARY_REQUEST, "The lamp is $85 and the rug is $12.", "correct concise"),
        (demo_task.SUMMARY_REQUEST, "The lamp is $12 and the rug is $85.", "concise"),
        (demo_task.SUMMARY_REQUEST, "The lamp is $85.", "concise"),
    ],
)
def test_demo_gold(request_text, answer, passed):
    gold = demo_task.gold(FACTS + request_text, answer)
    assert [name for name, label in gold.items() if label] == passed.split()
    assert not demo_task.gold(FACTS + request_text, answer, finished=False)["correct"]


def test_greedy_is_read_into_the_row_and_is_no_criterion():
    records = [
        {"prompt": "p", "completion": "a", "correct": True, "greedy": True},
        {"prompt": "p", "completion": "b", "correct": False, "greedy": "false"},
        {"prompt": "p", "completion": "c", "correct": False},
    ]
    data = read_labelled([records])
    assert data.criteria == ["correct"]
    assert [row.greedy for row in data.rows] == [True, False, False]
