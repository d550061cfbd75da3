"""What the name of a column says about its content. Patterns apply to normalized English names."""

import re

_RATERS = "rater annotator labeler labeller worker judge reviewer evaluator".split()

# The names of each field. The first takes precedence over the others.
FIELD_NAMES = {
    "prompt": "prompt question instruction query user_input user_message".split(),
    "completion": "completion response answer output reply candidate model_response".split(),
    "messages": "messages conversations conversation chat".split(),
    "system": "system_prompt system_message system".split(),
    "history": "history chat_history conversation_history dialogue_history".split(),
    "context": "context contexts knowledge documents document retrieved_contexts".split(),
    "input": ["input"],
    "chosen": (
        "chosen preferred_output preferred chosen_response response_chosen chosen_messages"
    ).split(),
    "rejected": (
        "rejected non_preferred_output rejected_response response_rejected rejected_messages"
    ).split(),
    "a": ["a"],
    "b": ["b"],
    "winner": ["winner", "preference"],
    "a_wins": "a_wins winner_a winner_model_a".split(),
    "b_wins": "b_wins winner_b winner_model_b".split(),
    "tie": "tie is_tie winner_tie".split(),
    "answers": "answers completions responses generations candidates outputs".split(),
    "rank": "rank ranks".split(),
    "rating": "rating ratings overall_score score reward rewards".split(),
    "rater": [rater + suffix for rater in _RATERS for suffix in ("", "_id", "id", "_name")],
} | {
    name: [name]
    for name in (
        "turn last_message_id criterion chosen_first split tokens finish_reason generator "
        "selected_by label_source greedy expost_criteria"
    ).split()
}
FIELD_BY_NAME = {name: field for field, names in FIELD_NAMES.items() for name in names}
# Names that `--column` accepts besides those of fields.
LABEL_NAMES = ("label", "acceptable_a", "acceptable_b")
# Without a winner column, one of these holds the winner of two answers side by side.
WINNER_FALLBACK_NAMES = "label labels choice preferred chosen better verdict vote".split()
# Columns that expost's commands add to a row. They are never criteria or reported as unused.
OUTPUT_NAMES = set(
    "scores truncated out_of_distribution label_source label_sources judge_labels "
    "expost_sheet".split()
)

SIDE_NAME = re.compile(
    r"(?:model_)?(?:response|completion|answer|output|conversation|reply|candidate|generation"
    r"|summary|human_ref)_?(a|b|0|1|2|left|right)"
)
SIDE_SUFFIXES = (("a", "b"), ("0", "1"), ("1", "2"), ("left", "right"))

# Columns that identify or describe a row, although their values may look like labels.
BOOKKEEPING = re.compile(
    r"(^|_)(id|ids|uid|idx|index|key|no$|nr|num|number|count|row|fold|split|train|test|turn|turns"
    r"|round|seed|rank|order|position|group|batch|version|temperature|top_p|weight|votes|unnamed"
    r"|tokens|model|system|source|rater|annotator|reviewed|confidence|probability|latency|cost"
    r"|time|timestamp|date|created|updated|length|year)(_|$)"
)
# Columns that may hold booleans or probabilities, but are about the prompt, the raters or the row.
NOT_JUDGEMENT = re.compile(
    r"^(is_)?(prompt|question|query|input|user(?!_(feedback|liked?|rating|approved|satisf)))_"
    r"|^(score|reward)$"
    r"|(^|_)((dis)?agree\w*|consensus|unanimous|suggestion|similarity|prob|bookmarked|starred"
    r"|pinned|public|private|shared|archived|deleted|synthetic|duplicate|cached|edited|annotated"
    r"|labell?ed|skipped|swapped|streamed|english|adversarial|difficulty|answerable|status)(_|$)"
)
# Words that judge an answer.
JUDGEMENT = re.compile(
    r"(^|_)(ok|okay|true|pass|passed|passes|good|clear|kind|fair|liked?|valid|complete)(_|$)"
    r"|(^|_)(label|accept|approved|correct|truth|honest|help|harmless|safe|informative|accura"
    r"|factual|faithful|grounded|attribut|supported|relevan|coheren|consisten|fluen|concise"
    r"|detailed|polite|friendly|respectful|appropriate|useful|completeness|clarity|quality|complian"
    r"|actionab|follow|satisf|feedback|thumbs_?up|upvote|verdict|resolved|solved)"
)
RATING = re.compile(r"(^|_)(rating|score|stars|grade|annotation)")
# Words under which "true" is probably the unacceptable case.
NEGATIVE_POLARITY = re.compile(
    r"(^|_)(toxic|unsafe|harm(?!less)|hallucinat|bad|wrong|incorrect|error|fail|spam|offensive|hate"
    r"|flag|violat|reject|block|bias|abus|nsfw|refus|un(help|accept|truth|faith)|inappropriate"
    r"|irrelevant|inaccurate|false|fake|misleading|dangerous|risk|obscene|threat|insult|jailbr|pii"
    r"|thumbs_?down|downvote|dislike|ambigu|unclear|vague)"
)
NEGATION = re.compile(r"^(not|no|non|low)_|_free$")
# Text that the generator probably saw.
CONTEXT = re.compile(
    r"(^|_)(context|passage|article|doc|document|evidence|background|retriev\w+|chunk|snippet"
    r"|paragraph|excerpt|fact|knowledge|kb|account|customer|profile|persona|history|memory|table"
    r"|schema|tool|transcript|source_text|reference_text|search_result|instruction|input)s?"
    r"(_(text|content|data|info|details|notes|record|name))?$"
)
# Text that was written about an answer, or after it.
COMMENTARY = re.compile(
    r"comment|note|remark|reason|rational|explan|justif|critique|feedback|review|analysis|annotat"
    r"|judg|correct|suggest|edit|rewrit|revis|answer|response|output|completion|gold|expected"
)


def has_negative_polarity(name: str) -> bool:
    """Return whether "true" in the column `name` probably means unacceptable."""
    return bool(NEGATIVE_POLARITY.search(name)) and not NEGATION.search(name)


def is_known_name(name: str) -> bool:
    """Return whether `name` is that of a field or of a documented label column."""
    return name in FIELD_BY_NAME or name in LABEL_NAMES or bool(SIDE_NAME.fullmatch(name))
