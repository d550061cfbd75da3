"""`label_source` and `selected_by`: reading, converting, and choosing the labels to trust."""

import pytest

from expost.data.provenance import combine_label_sources, select_trusted
from expost.data.reading import read_labelled, read_pool
from expost.data.records import Pair, Row
from expost.errors import InputError
from support import tiny

ROW = {"prompt": "q", "completion": "a", "correct": True}
PAIR = {"prompt": "q", "chosen": "a", "rejected": "b", "chosen_correct": True}


def test_label_source_is_a_field_and_not_a_criterion():
    cells = ["Human", " LLM ", "rule", "", None]
    data = read_labelled([[ROW | {"Label Source": cell} for cell in cells]])
    assert data.criteria == ["correct"]
    assert [row.label_source for row in data.rows] == ["human", "judge", "rule", None, None]
    assert len({repr(row) for row in data.rows}) == 1


def test_unknown_label_source_is_an_error_that_can_be_ignored():
    records = [ROW | {"label_source": "batch 7"}]
    with pytest.raises(InputError, match="human, judge or rule, not 'batch 7'"):
        read_labelled([records])
    assert read_labelled([records], columns={"ignore": "label_source"}).rows[0].label_source is None


def test_convert_keeps_the_provenance_of_rows_pairs_and_sides(tmp_path, cli):
    provenance = {"label_source": "judge", "selected_by": "correction"}
    path = tiny.write_jsonl(tmp_path / "data.jsonl", [ROW | provenance, PAIR | provenance])
    items = read_labelled([cli("convert", path).rows]).items
    assert [type(item) for item in items] == [Row, Pair, Row]
    assert all(item.label_source == "judge" and item.is_selection_biased for item in items)


@pytest.mark.parametrize(
    ("selected_by", "is_biased"),
    [("", False), ("random", False), ("Spot check", False), ("correction", True), ("active", True)],
)
def test_only_random_selections_are_unbiased(selected_by, is_biased):
    (row,) = read_labelled([[ROW | {"selected_by": selected_by}]]).rows
    assert row.is_selection_biased == is_biased


def test_human_labels_exclude_the_others():
    unstated, human, judge, rule = (
        Row("q", str(source), label_source=source) for source in (None, "human", "judge", "rule")
    )
    assert select_trusted([judge, unstated, rule, human]) == [unstated, human]
    assert select_trusted([judge, rule]) == [judge, rule]
    assert combine_label_sources(["human", "rule", "judge"]) == "judge"
    assert combine_label_sources([None, "human"]) == "human"
    assert combine_label_sources([None]) is None


def test_pool_leaves_out_only_the_pairs_that_were_chosen():
    rows, _ = read_pool([ROW, PAIR | {"selected_by": "correction"}], ["correct"])
    assert [row.labels for row in rows] == [{"correct": 1}]
    with pytest.raises(InputError, match="is a pair"):
        read_pool([ROW, PAIR], ["correct"])
