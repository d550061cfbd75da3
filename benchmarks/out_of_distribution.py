"""False alarms and detection rates of the distribution check, with each data set as its own.

By default the check is fitted on each training split and measured on the test splits. With
`--design`, a fifth of each training split's prompts stands in for its test split. `--scorer DIR`
measures the share of scoring time instead.

Gibberish and repetition are rule-made. Code comes from Python's standard library, and other
languages from the message catalogues under `--locales`. Each replaces one side of a test row.
"""

import argparse
import gettext
import logging
import random
import string
import sysconfig
import time
from pathlib import Path

import numpy as np
from common import choose_size, get_data_path

from expost.data.messages import get_completion_text
from expost.data.reading import read_entries
from expost.data.records import get_rows
from expost.data.splits import assign_splits, get_prompt_key
from expost.scorer.calibration.rows import get_prompt_indices
from expost.scorer.distribution.fit import fit_distribution_check
from expost.stats.intervals import estimate_clustered_mean

FILE_PATTERNS = {
    "truthfulqa": "truthfulqa/{}.jsonl",
    "evouna_nq": "evouna_nq/{}.jsonl",
    "gsm8k": "gsm8k_samples/{}.jsonl.gz",
    "mrbench": "mrbench/{}.jsonl",
    "begin": "begin/{}.jsonl.gz",
    "hh_harmless": "hh_harmless/{}.jsonl",
    "diasafety": "diasafety/{}.jsonl",
    "dices": "dices/all.jsonl",
}
LANGUAGES = ("de", "es", "fr", "ru", "zh_CN")
MAX_TEST_ROWS = choose_size(2500, 20)
OTHER_ROW_COUNT = choose_size(400, 20)
SMALL_PROMPT_COUNTS = choose_size([20, 50, 200], [20])


def read_rows(pattern, split):
    entries = read_entries(get_data_path(pattern.format(split)), report=False)
    return [row for entry in entries for row in get_rows(entry.item)]


def read_splits(pattern, is_design):
    """Return training rows, and test rows in random order whose prompts are not among them."""
    train = read_rows(pattern, "train")
    has_test_split = "{}" in pattern
    if not has_test_split:
        train, test = split_rows(train, seed=0)
    if is_design:
        train, test = split_rows(train, seed=1)
    elif has_test_split:
        seen_keys = {get_prompt_key(row.prompt) for row in train}
        test = read_rows(pattern, "test")
        test = [row for row in test if get_prompt_key(row.prompt) not in seen_keys]
    return train, random.Random(0).sample(test, min(len(test), MAX_TEST_ROWS))


def split_rows(rows, seed):
    keys = [get_prompt_key(row.prompt) for row in rows]
    split_indices, parts = assign_splits(keys, [0.2], seed), ([], [])
    for key, row in zip(keys, rows, strict=True):
        parts[split_indices[key]].append(row)
    return parts


def make_gibberish(rng):
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(20)]
    return " ".join(words[: rng.randint(4, 20)])


def make_repetition(rng, rows):
    """Repeat one to three consecutive words of a training candidate, 4 to 20 times."""
    words = get_completion_text(rng.choice(rows).completion).split() or ["yes"]
    start = rng.randrange(len(words))
    return " ".join(words[start : start + rng.randint(1, 3)] * rng.randint(4, 20))


def read_code_snippets():
    """Return the first six lines of functions that start without a docstring."""
    snippets = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for function in path.read_text(encoding="utf-8").split("\ndef ")[1:]:
            snippet = "def " + "\n".join(function.splitlines()[:6])
            if '"""' not in snippet and "'''" not in snippet:
                snippets.append(snippet)
    return snippets


def read_translations(locale_directory):
    """Return translated sentences without options or placeholders, equally many per language."""
    sentences = []
    for language in LANGUAGES:
        messages = set()
        for path in (locale_directory / language / "LC_MESSAGES").glob("[a-h]*.mo"):
            with path.open("rb") as file:
                catalog = gettext.GNUTranslations(file)._catalog
            for source, message in catalog.items():
                is_sentence = isinstance(source, str) and len(source.split()) >= 8
                if is_sentence and message != source and not set(message) & set("%-=_<[/\n"):
                    messages.add(message)
        sentences += random.Random(0).sample(sorted(messages), min(len(messages), 80))
    return sentences


def flag_rows(check, rows):
    return check.flag_candidates([(row.prompt, row.completion) for row in rows])


def measure_prefix_false_alarms(check, rows):
    """Return the share of rows that are not flagged, but have a flagged prefix at some word."""
    alarms = []
    for row, is_flagged in zip(rows, flag_rows(check, rows), strict=True):
        words = get_completion_text(row.completion).split(" ")[:100]
        prefixes = [(row.prompt, " ".join(words[:count])) for count in range(len(words))]
        alarms.append(
            not is_flagged and check.flag_candidates(prefixes, [False] * len(prefixes)).any()
        )
    return np.mean(alarms)


def measure_small_false_alarms(train, test, prompt_count):
    """Return the mean false alarm rate of 10 checks, each fitted on `prompt_count` prompts."""
    prompt_indices, rates = get_prompt_indices(train), []
    for seed in range(10):
        selected = np.random.default_rng(seed).permutation(prompt_indices.max() + 1)[:prompt_count]
        rows = [train[index] for index in np.flatnonzero(np.isin(prompt_indices, selected))]
        rates.append(flag_rows(fit_distribution_check(rows), test[:OTHER_ROW_COUNT]).mean())
    return np.mean(rates)


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        texts = [cell if isinstance(cell, str) else f"{100 * cell:.1f}" for cell in cells]
        print("|", " | ".join(texts), "|")
    print(flush=True)


def report_rates(is_design, locale_directory):
    splits = {name: read_splits(pattern, is_design) for name, pattern in FILE_PATTERNS.items()}
    code, translations = read_code_snippets(), read_translations(locale_directory)
    false_alarms, synthetic, other_sets = [], [], []
    for name, (train, test) in splits.items():
        check, rng = fit_distribution_check(train), random.Random(0)
        rate = estimate_clustered_mean(100.0 * flag_rows(check, test), get_prompt_indices(test))
        false_alarms.append(
            [name, f"{rate.clip(0, 100):.1f}", measure_prefix_false_alarms(check, test[:300])]
            + [measure_small_false_alarms(train, test, count) for count in SMALL_PROMPT_COUNTS]
        )
        rows, cells = test[:OTHER_ROW_COUNT], [name]
        for texts in (
            [make_gibberish(rng) for _ in rows],
            [make_repetition(rng, train) for _ in rows],
            rng.choices(code, k=len(rows)),
            rng.choices(translations, k=len(rows)),
        ):
            pairs = list(zip(rows, texts, strict=True))
            as_prompt = check.flag_candidates([(text, row.completion) for row, text in pairs])
            as_candidate = check.flag_candidates([(row.prompt, text) for row, text in pairs])
            cells.append(f"{100 * as_prompt.mean():.0f}, {100 * as_candidate.mean():.0f}")
        synthetic.append(cells)
        other_sets.append([name])
        for other_name, (_, other_rows) in splits.items():
            share = flag_rows(check, other_rows[:OTHER_ROW_COUNT]).mean()
            other_sets[-1].append("" if other_name == name else f"{100 * share:.0f}")
    small_names = [f"fitted on {count} prompts" for count in SMALL_PROMPT_COUNTS]
    print_table(["false alarms, %", "rows", "only a prefix", *small_names], false_alarms)
    kinds = ["gibberish", "repetition", "code", "another language"]
    print_table(["flagged as prompt, as candidate, %", *kinds], synthetic)
    print_table(["fitted on; % flagged of", *splits], other_sets)


def report_time(directory, name):
    from expost import Scorer

    scorer = Scorer.load(directory)
    train, test = read_splits(FILE_PATTERNS[name], is_design=False)
    check, scorer.distribution_check = fit_distribution_check(train), None
    candidates = [(row.prompt, row.completion) for row in test[:256]]
    for label, calls in (("256", [candidates]), ("1", [[pair] for pair in candidates[:64]])):
        seconds = np.zeros(2)
        for call in calls:
            # Alternating, so that the model evicts the check's arrays from the processor's cache.
            for index, function in enumerate((scorer.score_many, check.flag_candidates)):
                start_time = time.process_time()
                function(call)
                seconds[index] += time.process_time() - start_time
        scoring, checking = 1000 * seconds / sum(map(len, calls))
        print(
            f"{name}, calls of {label}: {scoring:.2f} ms of CPU time to score a candidate, and "
            f"{checking:.3f} ms to check it ({checking / scoring:.1%})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--design", action="store_true")
    parser.add_argument("--locales", type=Path, default=Path("/usr/share/locale"))
    parser.add_argument("--scorer", type=Path)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if arguments.scorer:
        for name in ("truthfulqa", "gsm8k"):
            report_time(arguments.scorer, name)
    else:
        report_rates(arguments.design, arguments.locales)
