import csv
import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expost.data.reading import read_labelled
from expost.data.records import Pair
from expost.data.spreadsheet import write_sheet
from expost.labeling.pairs import choose_unresolved_pairs
from expost.scorer.manifest import Manifest
from support import tiny


@given(st.lists(st.integers(0, 5), min_size=2, max_size=7), st.integers(0, 9))
def test_rounds_of_pairs_give_a_total_order_without_redundant_pairs(utilities, seed):
    answers, labelled_pairs, rng = [str(n) for n in range(len(utilities))], [], random.Random(seed)
    known_orders = {(n, n) for n in range(len(utilities))}
    while pairs := choose_unresolved_pairs(answers, labelled_pairs, rng):
        assert known_orders.isdisjoint(
            order for pair in pairs for order in itertools.permutations(pair)
        )
        for pair in pairs:
            better, worse = sorted(pair, key=lambda index: -utilities[index])
            labelled_pairs.append(
                Pair("q", answers[better], answers[worse], utilities[better] == utilities[worse])
            )
            known_orders |= {
                (a, b) for a, b in itertools.permutations(pair) if utilities[a] >= utilities[b]
            }
        for _ in utilities:
            known_orders |= {(a, d) for a, b in known_orders for c, d in known_orders if b == c}
    assert all(
        {(a, b), (b, a)} & known_orders for a, b in itertools.combinations(range(len(utilities)), 2)
    )


def test_the_order_of_display_is_random():
    rng = random.Random(0)
    assert (
        80 < sum(choose_unresolved_pairs(["x", "y"], [], rng) == [[0, 1]] for _ in range(200)) < 120
    )


TEXTS = st.text("=+-@'\t\r\n ,\"07aé", min_size=1) | st.sampled_from(["TRUE", '[{"role": "x"}]'])


@given(TEXTS, TEXTS)
def test_a_sheet_holds_no_formula_and_reads_back_exactly(tmp_path_factory, prompt, answer):
    path = tmp_path_factory.getbasetemp() / "sheet.csv"
    with path.open("w", newline="") as file:
        write_sheet(
            [{"prompt": prompt, "response_a": answer, "response_b": "z", "winner": "a"}], file
        )
    with path.open(newline="") as file:
        assert not any(
            cell.lstrip()[:1] in tuple("=+-@07") for row in csv.reader(file) for cell in row
        )
    assert read_labelled([path]).items == [Pair(prompt, answer, "z", chosen_first=True)]


@pytest.mark.parametrize("name", ["pairs.csv", "pairs.jsonl"])
def test_the_filled_in_file_trains_and_guides_the_next_round(tmp_path, cli, causal_backbone, name):
    prompts = [{"prompt": [{"role": "user", "content": f"question {n}"}]} for n in range(15)]
    arguments = ["pairs", tiny.write_jsonl(tmp_path / "p.jsonl", prompts), "-n", 4, "--seed", 0]
    arguments += ["--generator", causal_backbone, "--max-tokens", 5]
    path = tmp_path / name
    assert cli(*arguments, "--out", path).code == 0
    assert "winner must be a, b or tie" in cli("train", path, "--out", tmp_path / "scorer").err
    blank, filled = '"","",""', '"B","no","Yes"'
    if path.suffix == ".jsonl":
        blank = 'null, "acceptable_a": null, "acceptable_b": null'
        filled = '"b", "acceptable_a": false, "acceptable_b": true'
    path.write_bytes(path.read_bytes().replace(blank.encode(), filled.encode()))
    data = read_labelled([path])
    pairs = [item for item in data.items if isinstance(item, Pair)]
    assert len(pairs) == 30 and pairs[0].prompt == prompts[0]["prompt"]
    assert {row.completion for row in data.rows if row.labels["label"]} == {p.chosen for p in pairs}
    assert cli("train", path, "--out", tmp_path / "scorer", "--backbone", causal_backbone).code == 0
    assert Manifest.read(tmp_path / "scorer").meaning == "acceptability"
    assert "may hold labels" in cli(*arguments, "--out", path).err
    asked = {frozenset([pair.chosen, pair.rejected]) for pair in pairs}
    later = {
        frozenset([r["response_a"], r["response_b"]])
        for r in cli(*arguments, "--labelled", path).rows
    }
    assert later and asked.isdisjoint(later) and set().union(*later) <= set().union(*asked)
