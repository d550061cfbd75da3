"""SQuAD's questions, and the rule that labels an answer."""

import hashlib

from common import get_data_path, read_jsonl

MAX_WORDS = 30


def read_split(name):
    return read_jsonl(get_data_path(f"squad/{name}.jsonl.gz"))


def compute_digest(text):
    return hashlib.sha256(text.encode()).digest()


def select_one_per_paragraph(records):
    """Questions about one paragraph are not independent draws."""
    by_paragraph = {}
    for record in records:
        by_paragraph.setdefault(record["prompt"].rpartition("\n\n")[0], record)
    return [by_paragraph[paragraph] for paragraph in sorted(by_paragraph, key=compute_digest)]


def is_correct(completion, finish_reason, references):
    has_reference = any(reference.lower() in completion.lower() for reference in references)
    return has_reference and finish_reason == "stop" and len(completion.split()) <= MAX_WORDS
