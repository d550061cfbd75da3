"""The layouts that column names alone do not describe. Each is a default for `--column`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache

from expost.data.columns import normalize_name


@dataclass(frozen=True)
class Layout:
    """How to read the records that have a column for each pattern in `signature`.

    Attributes:
        name: The name that `expost convert` reports.
        signature: Patterns of normalized top-level column names.
        columns: The path of each field, in the syntax of `--column`. A path that selects nothing
            is skipped, and `||` separates alternatives.
        inputs: Path patterns of columns that are renamed to the text that `*` matches.
        questions: As `inputs`, for columns that hold raters' answers.
        encoded: Fields whose text may be JSON. A list of texts has one entry per turn.
        annotations: A list of annotations, each of which makes one record.
        tree: A message with nested `replies`. Each user message with replies makes one record.
    """

    name: str
    signature: Sequence[str]
    columns: Mapping[str, str] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    questions: Sequence[str] = ()
    encoded: Sequence[str] = ()
    annotations: str | None = None
    tree: str | None = None


_STRENGTH = "-1|-2|-3/1|2|3/0"
_CHAT = "snapshot.chat.chat"

LAYOUTS = (
    Layout(
        "Label Studio",
        ["data", "annotations"],
        {"winner": "*.selected", "rater": "completed_by.id||completed_by"},
        inputs=["data.*"],
        questions=["*.choices", "*.rating", "*.number"],
        annotations="annotations",
    ),
    Layout("Argilla", ["fields", "responses"], inputs=["fields.*"], questions=["responses.*"]),
    Layout("Argilla", ["*_responses", "*_responses_users"], questions=["*.responses"]),
    Layout(
        "Open WebUI",
        ["data", "snapshot"],
        {
            "messages": f"{_CHAT}.history.messages||{_CHAT}.messages",
            "last_message_id": "meta.message_id",
            "label": "data.rating:1/-1",
        },
    ),
    Layout("OpenAssistant", ["message_tree_id", "prompt"], tree="prompt"),
    Layout("Chatbot Arena", ["winner_model_a", "winner_model_b"], encoded=["prompt", "a", "b"]),
    Layout("PKU-SafeRLHF", ["is_response_0_safe", "safer_*"], {"winner": "safer_response_id"}),
    Layout("PKU-SafeRLHF", ["better_response_id"], {"winner": "better_response_id"}),
    Layout("SHP", ["human_ref_a", "human_ref_b", "labels"], {"winner": "labels:1/0"}),
    Layout("HelpSteer3", ["response1", "overall_pref*"], {"winner": f"overall_pref*:{_STRENGTH}"}),
    Layout("HelpSteer2", ["response_1", "preference_str*"], {"winner": f"*_strength:{_STRENGTH}"}),
    Layout(
        "HaluEval",
        ["right_*", "hallucinated_*"],
        {"chosen": "right_*", "rejected": "hallucinated_*"},
    ),
    Layout("distilabel", ["chosen", "rejected", "status"], {"tie": "status:tie/*"}),
    Layout("traces", ["id", "input", "output"], encoded=["input", "completion"]),
)


@lru_cache(maxsize=256)
def find_layout(keys: tuple[str, ...]) -> Layout | None:
    """Return the first layout whose signature matches the column names `keys`."""
    names = [normalize_name(key) for key in keys]
    for layout in LAYOUTS:
        if all(any(fnmatchcase(name, pattern) for name in names) for pattern in layout.signature):
            return layout
    return None
