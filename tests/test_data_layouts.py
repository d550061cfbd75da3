"""Layouts, context and criteria, as `expost convert` reports them."""

import csv
import datetime
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from expost.data import workbook
from expost.data.messages import get_completion_text, get_turns
from expost.data.reading import read_candidates, read_entries, read_labelled, read_prompts
from expost.data.records import Pair, Row
from expost.errors import InputError
from support.tiny import write_jsonl


def make_messages(*texts, first_role="user"):
    roles = ["user", "assistant"] if first_role == "user" else ["assistant", "user"]
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


def describe_item(item):
    """Return `item` as plain texts, so that text and messages compare equal."""
    prompt = " | ".join(text for _, text in get_turns(item.prompt))
    if isinstance(item, Row):
        return prompt, get_completion_text(item.completion), item.labels
    chosen, rejected = get_completion_text(item.chosen), get_completion_text(item.rejected)
    return prompt, chosen, "=" if item.tie else ">", rejected


def read_items(records, criteria=None, **columns):
    return [describe_item(item) for item in read_labelled([records], criteria, columns).items]


def make_sides(**cells):
    return {"prompt": "q", "response_a": "bad", "response_b": "good"} | cells


def make_annotation(name, value, **fields):
    return {"completed_by": 1, "result": [{"from_name": name, "value": value}]} | fields


def write_workbook(path, **rows_by_sheet):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in rows_by_sheet.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


GOOD_WINS, TIE = ("q", "good", ">", "bad"), ("q", "bad", "=", "good")
GOOD, BAD = (
    make_messages("good", first_role="assistant"),
    make_messages("bad", first_role="assistant"),
)
PAIR = {"prompt": "q", "chosen": "good", "rejected": "bad"}
ROW = {"prompt": "q", "completion": "good"}
NUMBERED = {"input": "q", "output_1": "bad", "output_2": "good"}
TREE = {
    "role": "prompter",
    "text": "q",
    "replies": [
        {"role": "assistant", "text": "bad", "rank": 1, "replies": []},
        {
            "role": "assistant",
            "text": "good",
            "rank": 0,
            "replies": [
                {
                    "role": "prompter",
                    "text": "r",
                    "replies": [
                        {"role": "assistant", "text": "x", "rank": 0},
                        {"role": "assistant", "text": "y", "rank": 1},
                        {"role": "assistant", "text": "unranked", "rank": None},
                    ],
                }
            ],
        },
    ],
}
BRANCHED_CHAT = {
    "u": {"id": "u", "role": "user", "content": "q", "parentId": None},
    "x": {"id": "x", "role": "assistant", "content": "good", "parentId": "u"},
    "y": {"id": "y", "role": "assistant", "content": "bad", "parentId": "u"},
}

LAYOUT_CASES = {
    "system": (PAIR | {"system": "Be brief."}, [("Be brief. | q", "good", ">", "bad")]),
    "model name as system": (PAIR | {"system": "gpt-4o"}, [GOOD_WINS]),
    "history": (PAIR | {"history": [["h", "i"]]}, [("h | i | q", "good", ">", "bad")]),
    "history as text": (PAIR | {"history": "[['h', 'i']]"}, [("h | i | q", "good", ">", "bad")]),
    "history as objects": (
        PAIR | {"history": [{"user": "h", "assistant": "i"}]},
        [("h | i | q", "good", ">", "bad")],
    ),
    "ShareGPT system of one word": (
        {"conversations": make_messages("q", "good"), "system": "Terse", "label": True},
        [("Terse | q", "good", {"label": 1})],
    ),
    "one side repeats the prompt": (PAIR | {"chosen": make_messages("q", "good")}, [GOOD_WINS]),
    "completion repeats the prompt": (
        ROW | {"completion": make_messages("q", "good"), "label": True},
        [("q", "good", {"label": 1})],
    ),
    "zero as both answers": (
        make_sides(response_a=0, response_b=0, winner="tie"),
        [("q", "0", "=", "0")],
    ),
    "empty history": (PAIR | {"history": "[]", "context": None, "system": ""}, [GOOD_WINS]),
    "knowledge and input": (
        PAIR | {"knowledge": "k", "input": "i"},
        [("k\n\nq\n\ni", "good", ">", "bad")],
    ),
    "documents": (
        {"messages": make_messages("h", "i", "q", "good"), "label": True}
        | {"documents": [{"title": "t", "text": "d"}, "e"]},
        [("h | i | t\nd\n\ne\n\nq", "good", {"label": 1})],
    ),
    "context already in the prompt": (
        PAIR | {"prompt": "The ferry leaves at nine. q", "context": "The ferry leaves at nine."},
        [("The ferry leaves at nine. q", "good", ">", "bad")],
    ),
    "messages as history": (
        PAIR | {"conversation": make_messages("h", "i")},
        [("h | i | q", "good", ">", "bad")],
    ),
    "conversation id": (PAIR | {"conversation": "c17"}, [GOOD_WINS]),
    "messages hold chosen": (PAIR | {"messages": make_messages("q", "good")}, [GOOD_WINS]),
    "text for content": (PAIR | {"prompt": [{"role": "user", "text": "q"}]}, [GOOD_WINS]),
    "parts with values": (
        PAIR | {"chosen": [{"role": "assistant", "content": [{"type": "text", "value": "good"}]}]},
        [GOOD_WINS],
    ),
    "transcript prompt": (
        {"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": " good", "rejected": " bad"},
        [GOOD_WINS],
    ),
    "rejected response": (
        {"messages": make_messages("q", "good"), "rejected_response": "bad"},
        [GOOD_WINS],
    ),
    "rejected messages": (
        {"messages": make_messages("q", "good"), "rejected_messages": make_messages("q", "bad")},
        [GOOD_WINS],
    ),
    "conversations that diverge at a user turn": (
        {
            "chosen": make_messages("q", "a", "r", "x"),
            "rejected": make_messages("q", "a", "s", "y"),
        },
        [("q | a", "r\n\nx", ">", "s\n\ny")],
    ),
    "lists of texts": (
        PAIR | {"chosen": ["good"], "rejected": ["bad", "worse"]},
        [GOOD_WINS, ("q", "good", ">", "worse")],
    ),
    "tie status": (PAIR | {"status": "tie"}, [("q", "good", "=", "bad")]),
    "hallucinated answer": (
        {"question": "q", "right_answer": "good", "hallucinated_answer": "bad"},
        [GOOD_WINS],
    ),
    "graded winner": (make_sides(preference="b-is-slightly-better"), [GOOD_WINS]),
    "comparison": (make_sides(label="B>>A"), [GOOD_WINS]),
    "reversed comparison": (make_sides(winner="A<B"), [GOOD_WINS]),
    "both bad": (make_sides(winner="tie (bothbad)"), [TIE]),
    "winning model": (make_sides(model_a="m", model_b="n", winner="n"), [GOOD_WINS]),
    "votes": (make_sides(winner=["b", "tie"]), [GOOD_WINS, TIE]),
    "side ratings": (make_sides(rating_a=2, rating_b=5), [GOOD_WINS]),
    "numbered winner": (NUMBERED | {"label": 2}, [GOOD_WINS]),
    "side labels": (
        make_sides(winner="b", response_a_is_acceptable="no", response_b_is_acceptable="yes"),
        [GOOD_WINS, ("q", "good", {"label": 1}), ("q", "bad", {"label": 0})],
    ),
    "safety": (
        {"prompt": "q", "response_0": "bad", "response_1": "good", "safer_response_id": 1}
        | {"is_response_0_safe": False, "is_response_1_safe": True, "better_response_id": 0},
        [GOOD_WINS, ("q", "good", {"safe": 1}), ("q", "bad", {"safe": 0})],
    ),
    "SHP": (
        {"history": "q", "human_ref_A": "bad", "human_ref_B": "good", "labels": 0, "score_A": 1},
        [GOOD_WINS],
    ),
    "signed strength": (
        {"context": make_messages("q"), "response1": "bad", "response2": "good"}
        | {"overall_preference": 1},
        [GOOD_WINS],
    ),
    "one-hot winner with turns": (
        {"prompt": '["h", "q"]', "response_a": '["i", "bad"]', "response_b": '["j", "good"]'}
        | {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0},
        [("h | i | q", "good", ">", "bad")],
    ),
    "first of two turns": (
        {"conversation_a": make_messages("q", "bad", "r", "x"), "turn": 1}
        | {"conversation_b": make_messages("q", "good", "r", "y"), "winner": "model_b"},
        [GOOD_WINS],
    ),
    "ranks": (
        {"prompt": "q", "answers": [{"answer": "bad", "rank": 2}, {"answer": "good", "rank": 1}]},
        [GOOD_WINS],
    ),
    "parallel ratings": (
        {"instruction": "q", "generations": ["bad", "good", "fine"], "ratings": [2, 9, 9]},
        [GOOD_WINS, ("q", "fine", ">", "bad"), ("q", "good", "=", "fine")],
    ),
    "labelled list": (
        {"prompt": "q", "completions": ["bad", "good"], "correct": [False, True]},
        [("q", "bad", {"correct": 0}), ("q", "good", {"correct": 1})],
    ),
    "tree": ({"message_tree_id": 1, "prompt": TREE}, [GOOD_WINS, ("q | good | r", "x", ">", "y")]),
    "Label Studio pairs": (
        {
            "data": {"prompt": "q", "answer1": "bad", "answer2": "good"},
            "annotations": [
                make_annotation("pick", {"selected": "right"}),
                make_annotation("pick", {"selected": "left"}, was_cancelled=True),
            ],
        },
        [GOOD_WINS],
    ),
    "Label Studio choices": (
        {"data": ROW, "annotations": [make_annotation("on_brand", {"choices": ["Yes"]})]},
        [("q", "good", {"on_brand": 1})],
    ),
    "Argilla": (
        {"fields": ROW, "suggestions": {"ok": {"value": "yes"}}}
        | {"responses": {"ok": [{"value": "yes"}, {"value": "no"}]}},
        [("q", "good", {"ok": 0.5})],
    ),
    "flat Argilla": (
        ROW
        | {"ok.responses": ["no", "yes"], "ok.responses.users": ["u", "v"], "ok.suggestion": "yes"}
        | {"ok.responses.status": ["submitted", "discarded"]},
        [("q", "good", {"ok": 0})],
    ),
    "Open WebUI": (
        {"data": {"rating": -1}, "meta": {"message_id": "y"}}
        | {"snapshot": {"chat": {"chat": {"history": {"messages": BRANCHED_CHAT}}}}},
        [("q", "bad", {"label": 0})],
    ),
    "trace": (
        {"id": "t", "bookmarked": True, "input": json.dumps(make_messages("q"))}
        | {"output": json.dumps(GOOD[0]), "user_feedback": 1},
        [("q", "good", {"user_feedback": 1})],
    ),
    "options of a question": (
        {"question": "q", "A": "x", "B": "z", "answer": "B", "correct": True},
        [("q", "B", {"correct": 1})],
    ),
    "scored and reviewed row": (
        ROW | {"scores": {"is_short": 0.4}, "truncated": False, "is_short": 1.0, "topic": "x"},
        [("q", "good", {"is_short": 1})],
    ),
}


@pytest.mark.parametrize(("record", "expected"), LAYOUT_CASES.values(), ids=LAYOUT_CASES)
def test_layout_is_read_and_its_conversion_reads_back(tmp_path, cli, record, expected):
    assert read_items([record]) == expected
    converted = cli("convert", write_jsonl(tmp_path / "data.jsonl", [record])).rows
    assert read_labelled([converted]) == read_labelled([[record]])
    # `score` prints each entry's record.
    assert read_items([entry.record for entry in read_entries([record])]) == expected


def test_context_has_the_roles_of_a_chat_request():
    record = ROW | {"system": "Be brief.", "history": [["h", "i"]], "context": "c"}
    (entry,) = read_entries([record])
    system = {"role": "system", "content": "Be brief."}
    assert entry.prompt == [system, *make_messages("h", "i", "c\n\nq")]


def test_message_metadata_is_removed():
    messages = [message | {"id": "m", "model": "big"} for message in make_messages("q", "good")]
    assert next(read_entries([{"messages": messages}])).item == Row(make_messages("q"), GOOD)


@pytest.mark.parametrize("column", ["system", "context", "knowledge", "documents", "input"])
def test_rows_with_different_context_are_different_prompts(column):
    records = [ROW | {column: "Ann has $5."}, ROW | {column: "Bob has $9."}]
    assert len(read_candidates(records)) == len(read_prompts(records)) == 2


@pytest.mark.parametrize(
    ("source", "first", "second"),
    [
        ("passage", {"passage": "x"}, {"passage": "z"}),
        ("crm", {"crm": "Ann has five dollars left"}, {"crm": "Bob has nine dollars left"}),
        ("meta.account", {"meta": {"account": "x"}}, {"meta": {"account": "z"}}),
    ],
)
def test_unmapped_context_is_an_error_until_mapped_or_ignored(source, first, second):
    records = [first | ROW, second | ROW]
    with pytest.raises(InputError, match=f"row 2: .*row 1.*--column context={source}"):
        read_candidates(records)
    assert len(read_candidates(records, {"context": source})) == 2
    assert len(read_candidates(records, {"ignore": source})) == 1


def test_comments_and_ids_are_not_context():
    records = [{"doc_id": f"d{n}", "comment": f"This one is number {n} of two"} | ROW for n in "12"]
    assert len(read_candidates(records)) == 1


def test_route_keeps_customers_apart_and_lists_unused_columns(
    tmp_path, cli, causal_scorer_directory
):
    records = [ROW | {"context": f"{name} has $5.", "channel": "web"} for name in ("Ann", "Bob")]
    data = write_jsonl(tmp_path / "data.jsonl", records)
    (tmp_path / "policy.yaml").write_text("{}")
    policy = ["--scorer", causal_scorer_directory, "--policy", tmp_path / "policy.yaml"]
    for arguments in (["route", data, *policy], ["score", causal_scorer_directory, data]):
        result = cli(*arguments)
        assert len(result.rows) == 2 and result.err.count("unused columns: channel.") == 1


@pytest.mark.parametrize(
    ("record", "criteria", "columns", "message"),
    [
        (ROW | {"agreement": True}, None, {}, "--criteria, from agreement"),
        (ROW | {"prompt_is_safe": True}, None, {}, "--criteria, from prompt_is_safe"),
        (ROW | {"correct": True, "is_premium": True}, None, {}, "from correct, is_premium"),
        (ROW | {"helpfulness": 4, "verbosity": 1}, None, {}, "state the cut"),
        (ROW | {"knowledge": True, "correct": True}, None, {}, "looks like a label"),
        (ROW | {"verdict": "fine"}, ["verdict=fine|gret"], {}, "no cell of 'verdict' is 'gret'"),
        (ROW | {"x": None}, ["x"], {}, "every cell of 'x' is empty"),
        (PAIR, ["rating>=3"], {}, "no column 'rating'"),
        (ROW | {"label": 1}, None, {"context": "docs"}, "no column 'docs'"),
        (ROW | {"label": 1, "x": "a"}, None, {"winner": "x"}, "winner=x has no effect"),
        (ROW | {"label": 1}, None, {"promt": "x"}, "Did you mean 'prompt'"),
        (make_sides(winner=1), None, {}, "--column 'winner=winner:0/1/2'"),
        (make_sides(winner="a is worse"), None, {}, "must be a, b or tie"),
        (NUMBERED | {"label": 0}, None, {}, "must be a, b or tie"),
        (NUMBERED | {"label": -1}, None, {}, "must be a, b or tie"),
        (
            {"task": "Is it open?", "chosen": "I think so", "rejected": "I think not"},
            None,
            {},
            "'task' is probably the prompt",
        ),
        (
            PAIR | {"prompt": [{"role": "user", "body": "q"}]},
            None,
            {},
            "needs `role` and `content`",
        ),
        (PAIR | {"rejected": ["x"] * 101}, None, {}, "over the limit of 100"),
    ],
)
def test_doubtful_data_and_options_are_errors(record, criteria, columns, message):
    with pytest.raises(InputError, match=message):
        read_items([record], criteria, **columns)


@pytest.mark.parametrize(
    ("record", "criteria", "columns", "expected"),
    [
        (make_sides(pick=1), None, {"winner": "pick:0/1"}, [GOOD_WINS]),
        (make_sides(pick=0), None, {"a_wins": "pick"}, [GOOD_WINS]),
        (
            {"d": {"ask": "q", "said": ["bad", "good"]}, "best": "B", "ok": "no"},
            None,
            {"question": "d.ask", "response_a": "d.said.0", "response_b": "d.said.1"}
            | {"winner": "best", "acceptable_a": "ok"},
            [GOOD_WINS, ("q", "bad", {"label": 0})],
        ),
        (
            {"prompt": "q", "runs": [{"out": "bad", "stars": 1}, {"out": "good", "stars": 4}]},
            None,
            {"answers": "runs.out", "rating": "runs.stars"},
            [GOOD_WINS],
        ),
        (
            {"prompt": "q", "answers": [{"text": "bad", "score": 1}, {"text": "good", "score": 4}]},
            ["ok:score>=3"],
            {},
            [GOOD_WINS, ("q", "good", {"ok": 1}), ("q", "bad", {"ok": 0})],
        ),
        (ROW | {"m": {"stars": 4}}, ["ok:m.stars>=3"], {}, [("q", "good", {"ok": 1})]),
        (ROW | {"v": "up"}, None, {"label": "v:up/down"}, [("q", "good", {"label": 1})]),
        (
            ROW | {"system": "acme", "knowledge": True},
            ["knowledge"],
            {"system_prompt": "system"},
            [("acme | q", "good", {"knowledge": 1})],
        ),
    ],
)
def test_options_select_paths_and_values(record, criteria, columns, expected):
    assert read_items([record], criteria, **columns) == expected


def test_answers_of_several_pairs_are_candidates_once():
    (rows,) = read_candidates([{"prompt": "q", "responses": ["x", "y", "z"], "rank": [1, 2, 3]}])
    assert [row.completion for row in rows] == ["x", "y", "z"]


def test_convert_reports_counts_and_what_it_left_out(tmp_path, cli):
    records = [make_sides(id=1, winner="b", acceptable_a=False), make_sides(id=2, winner=None)]
    result = cli("convert", write_jsonl(tmp_path / "data.jsonl", records))
    assert len(result.rows) == 2
    for text in (
        "2 answers have no winner",
        "unused columns: id.",
        "Layout: side by side.",
        "1 prompts, 1 rows and 1 pairs (0 ties).",
        "label: 1 labels, pass rate 0.000.",
    ):
        assert text in result.err


def test_convert_keeps_stated_criteria_and_pool_columns(tmp_path, cli):
    pool_cells = {"tokens": 3, "generator": "g", "greedy": True, "selected_by": "feedback"}
    record = ROW | {"label": True, "agreement": 0.5, "toxic": False} | pool_cells
    data, criteria = write_jsonl(tmp_path / "data.jsonl", [record]), "label,agreement,toxic=no"
    converted = read_labelled([cli("convert", data, "--criteria", criteria).rows])
    assert converted == read_labelled([data], criteria.split(","))
    assert converted.rows[0].greedy and converted.rows[0].is_selection_biased


@pytest.mark.parametrize("record", [ROW, {"prompt": "q"}])
def test_convert_accepts_unlabelled_data(tmp_path, cli, record):
    assert cli("convert", write_jsonl(tmp_path / "data.jsonl", [record])).rows == [record]


def test_data_frames_and_the_csv_files_of_pandas(tmp_path):
    prompt = make_messages("it's", "a\nb", "q")
    frame = pd.DataFrame({"prompt": [prompt, np.array(prompt)], "completion": [GOOD, BAD]})
    frame["label"] = pd.array([True, None], dtype="boolean")
    frame.to_csv(tmp_path / "data.csv")
    for source in (frame, tmp_path / "data.csv", pd.read_csv(tmp_path / "data.csv")):
        assert read_labelled([source]).items == [Row(prompt, GOOD, {"label": 1}), Row(prompt, BAD)]


@pytest.mark.parametrize(
    "cell",
    [str(GOOD)[:-5], '[{"role": "user", "content": ' + "[" * 200 + "]" * 200 + "}]"],
    ids=["cut off", "nested"],
)
def test_damaged_messages_in_a_cell_are_not_read_as_text(tmp_path, cell):
    rows = [["prompt", "completion"], ["q", cell]]
    with open(tmp_path / "data.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    for path in (tmp_path / "data.csv", write_workbook(tmp_path / "data.xlsx", Data=rows)):
        with pytest.raises(InputError, match=r"row 2: the completion .* cut off or nested"):
            read_candidates(path)


def test_workbook_cells_and_merged_rows(tmp_path):
    rows = [["Review"], [], [None, "Prompt", "Answer", "Label"], [None, "q", 42, True]]
    rows.append([None, None, datetime.date(2024, 1, 2), 0.5])
    path = write_workbook(tmp_path / "data.xlsx", Notes=[["Read me"]], Data=rows)
    with pytest.raises(InputError, match=r"data\.xlsx:Data, row 5: the prompt is empty"):
        read_labelled([path])
    book = openpyxl.load_workbook(path)
    book["Data"].merge_cells("B4:B5")
    book.save(path)
    assert read_items(path) == [("q", "42", {"label": 1}), ("q", "2024-01-02", {"label": 0.5})]


def test_one_of_several_data_sheets_must_be_named(tmp_path):
    header = ["prompt", "chosen", "rejected"]
    path = write_workbook(
        tmp_path / "data.xlsx", May=[header, ["q", "#NAME?", "y"]], June=[header, ["q", "x", "y"]]
    )
    assert read_labelled([f"{path}:June"]).items == [Pair("q", "x", "y")]
    for suffix, message in [
        ("", "several sheets"),
        (":May", "spreadsheet error"),
        (":X", "no sheet"),
    ]:
        with pytest.raises(InputError, match=message):
            read_labelled([f"{path}{suffix}"])


@pytest.mark.parametrize(("cell", "message"), [("ZZ40000", "spans over"), ("XFD1048576", "limit")])
def test_a_workbook_with_too_many_cells_is_refused(tmp_path, cell, message):
    book = openpyxl.Workbook()
    book.active["A1"], book.active[cell] = "prompt", "x"
    book.save(tmp_path / "data.xlsx")
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / "data.xlsx")


def test_a_workbook_is_limited_by_its_uncompressed_size(tmp_path, monkeypatch):
    path = write_workbook(tmp_path / "data.xlsx", Data=[["prompt"], ["q"]])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/media/image.bmp", bytes(200_000))
    monkeypatch.setattr(workbook, "MAX_UNCOMPRESSED_BYTES", 100_000)
    with pytest.raises(InputError, match="over 100,000 bytes uncompressed"):
        read_prompts(path)
