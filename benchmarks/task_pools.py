"""The scorers and labelled pools of the live tasks, made on first use.

Pools are sampled and scored in shards, so an interrupted run resumes and a larger one reuses them.
"""

import runpy
from dataclasses import astuple
from functools import cache
from itertools import batched

import numpy as np
import squad_task
from common import (
    MODEL,
    ROOT,
    WORK_DIRECTORY,
    choose_size,
    get_backbone,
    get_data_path,
    read_jsonl,
    write_jsonl,
)

import expost
from expost.data import demo_task
from expost.data.reading import read_entries
from expost.data.records import Row
from expost.eval import demo
from expost.eval.frontier import Frontier
from expost.eval.studies.shift.pools import shuffle_prompts
from expost.generator.pool import sample_pool
from expost.router.offline.pool import Prefixes
from expost.router.offline.rows import build_gold_labels, flatten_groups
from expost.router.offline.scoring import build_pool, check_rows, score_pool_rows
from expost.scorer.held_out import read_held_out_scores
from expost.scorer.manifest import Manifest
from expost.scorer.result import ScoreResult, concatenate_results

PROMPT_SEEDS = {"train": 0, "tune": 1, "test": 2}
MAX_TOKENS = demo_task.MAX_TOKENS | {"squad": 64, "commongen": 40}
LABEL_NAMES = (*demo_task.CRITERIA, "label")
# A greedy candidate, and the 16 samples of the baseline.
CANDIDATE_COUNT = 17
SHARD_PROMPT_COUNT = choose_size(10, 2)
TRAINING_PROMPT_COUNTS = {"squad": 300, "commongen": 500, "summary": 150}
label_commongen = runpy.run_path(str(ROOT / "configs" / "study-commongen.py"))["gold"]

open_generator = cache(expost.open_generator)
load_scorer = cache(expost.Scorer.load)


@cache
def get_squad_references(split):
    """Map prompts to references. Tuning and training use different paragraphs."""
    if split == "test":
        records = squad_task.read_split("test")
        records.sort(key=lambda record: squad_task.compute_digest(record["prompt"]))
    else:
        records = squad_task.select_one_per_paragraph(squad_task.read_split("train"))
        records = records[1::2] if split == "tune" else records[::2]
    return {record["prompt"]: record["references"] for record in records}


@cache
def get_commongen_prompts(split):
    """Return prompts in the order of the shift study. Tuning takes them from the other end."""
    path = get_data_path(f"commongen/{'test' if split == 'test' else 'train'}.jsonl.gz")
    prompts = list(shuffle_prompts([record["prompt"] for record in read_jsonl(path)], 0).values())
    return prompts[::-1] if split == "tune" else prompts


def list_prompts(task, split, count):
    if task == "commongen":
        return get_commongen_prompts(split)[:count]
    if task == "squad":
        return list(get_squad_references(split))[:count]
    return demo_task.make_prompts(count, PROMPT_SEEDS[split], task)


def label_row(task, split, row):
    prompt, completion, finish_reason = row["prompt"], row["completion"], row["finish_reason"]
    if task == "squad":
        references = get_squad_references(split)[prompt]
        return row | {"label": squad_task.is_correct(completion, finish_reason, references)}
    if task == "commongen":
        labels = label_commongen(prompt, completion, finish_reason == "stop")
        return row | {"label": labels["covers"] == 1}
    return row | demo_task.gold(prompt, completion, finish_reason == "stop")


def iter_shards(task, split, prompt_count, temperature, candidate_count=CANDIDATE_COUNT):
    """Yield the path of each shard, after sampling it if it doesn't exist."""
    for start in range(0, prompt_count, SHARD_PROMPT_COUNT):
        path = WORK_DIRECTORY / "pools" / f"{task}-{split}-{temperature}" / f"{start}.jsonl"
        if not path.exists():
            seed = 10**6 * PROMPT_SEEDS[split] + start * candidate_count
            sampling = expost.Sampling(
                temperature=temperature, max_tokens=MAX_TOKENS[task], seed=seed
            )
            shard_prompts = list_prompts(task, split, start + SHARD_PROMPT_COUNT)[start:]
            groups = sample_pool(
                open_generator(MODEL), shard_prompts, candidate_count, sampling, greedy_first=True
            )
            write_jsonl(path, [label_row(task, split, row) for rows in groups for row in rows])
        yield path


def get_or_train_scorer(task):
    directory = WORK_DIRECTORY / f"{task}-scorer"
    if directory.exists():
        return directory
    settings = {"backbone": get_backbone(MODEL)}
    if task == "question":
        records = [entry.record for entry in read_entries(demo_task.POOL)][: choose_size(None, 600)]
    else:
        settings |= {"batch_size": 12, "calibration_share": 0.15, "test_share": 0}
        shards = iter_shards(task, "train", TRAINING_PROMPT_COUNTS[task], demo_task.TEMPERATURE, 5)
        records = [row for path in shards for row in read_jsonl(path)]
    expost.train(records, directory, demo.TRAINING.model_copy(update=settings))
    return directory


def read_shard(path):
    rows = []
    for record in read_jsonl(path):
        labels = {name: float(record.pop(name)) for name in LABEL_NAMES if name in record}
        rows.append(Row(**record, labels=labels))
    return rows


def get_shard_scores(path, scorer_directory):
    """Return the `ScoreResult` of a shard's rows, and the prefix checks of each."""
    cache_path = path.with_suffix(f".{Manifest.read(scorer_directory).fingerprint}.npz")
    if not cache_path.exists():
        scorer, rows = load_scorer(scorer_directory), read_shard(path)
        result, prefixes = score_pool_rows(scorer, expost.Policy(), rows, True, show_progress=False)
        ends = np.cumsum([len(checks.scores) for checks in prefixes])[:-1]
        flat_prefixes = map(np.concatenate, zip(*prefixes, strict=True))
        partial_path = cache_path.with_suffix(".partial.npz")
        np.savez(partial_path, ends, *flat_prefixes, *astuple(result))
        partial_path.rename(cache_path)
    with np.load(cache_path) as arrays:
        ends, *fields = arrays.values()
    check_fields, result_fields = fields[: len(Prefixes._fields)], fields[len(Prefixes._fields) :]
    row_checks = [np.split(values, ends) for values in check_fields]
    return ScoreResult(*result_fields), list(map(Prefixes, *row_checks, strict=True))


def get_frontier(task, split, prompt_count, temperature=demo_task.TEMPERATURE):
    """Return the scored pool of `prompt_count` prompts. Its first criterion is correctness."""
    directory, policy = get_or_train_scorer(task), expost.Policy()
    criteria = list(Manifest.read(directory).criteria)
    groups, results, prefixes = [], [], []
    for path in iter_shards(task, split, prompt_count, temperature):
        groups += map(list, batched(read_shard(path), CANDIDATE_COUNT, strict=True))
        result, shard_prefixes = get_shard_scores(path, directory)
        results.append(result)
        prefixes += shard_prefixes
    rows = flatten_groups(groups)
    checked = check_rows(policy, rows, concatenate_results(results, len(criteria)))
    pool = build_pool(policy, groups, checked, build_gold_labels(policy, criteria, rows), prefixes)
    return Frontier(pool, criteria, read_held_out_scores(directory, len(criteria)))
