"""Rule-made gold labels for CommonGen: "Write one short sentence that uses all of these words".

`concise` and `detailed` exclude each other, and a longer sentence has room for more of the words.
"""

import re

MIN_WORDS, MAX_CONCISE_WORDS = 4, 12
MIN_DETAILED_WORDS, MAX_DETAILED_WORDS = 16, 30
# A sentence with a lower share of distinct words is padded by repetition.
MIN_DISTINCT_SHARE = 0.6
SUFFIXES = ("", "s", "es", "d", "ed", "ing")
IRREGULAR_FORMS = {
    "bend": "bent", "bite": "bit bitten", "blow": "blew blown", "break": "broke broken",
    "build": "built", "catch": "caught", "child": "children", "dig": "dug", "draw": "drew drawn",
    "drink": "drank drunk", "drive": "drove driven", "eat": "ate eaten", "fall": "fell fallen",
    "feed": "fed", "fight": "fought", "fly": "flew flown", "foot": "feet", "give": "gave given",
    "go": "went gone", "hang": "hung", "hold": "held", "kneel": "knelt", "knife": "knives",
    "lay": "laid", "lead": "led", "leaf": "leaves", "lie": "lay lying", "light": "lit",
    "make": "made", "man": "men", "person": "people", "ride": "rode ridden", "run": "ran",
    "shake": "shook shaken", "shoot": "shot", "sing": "sang sung", "sit": "sat", "sleep": "slept",
    "slide": "slid", "speak": "spoke spoken", "spin": "spun", "stand": "stood", "stick": "stuck",
    "sweep": "swept", "swim": "swam swum", "swing": "swung", "take": "took taken",
    "teach": "taught", "throw": "threw thrown", "tie": "tying", "tooth": "teeth",
    "wear": "wore worn", "woman": "women", "write": "wrote written",
}  # fmt: skip


def split_words(text: str) -> list[str]:
    """Return the lowercase words of `text`."""
    return re.findall(r"[^\W\d_]+", text.lower().replace("'s", "").replace("’s", ""))


def get_inflections(word: str) -> set[str]:
    """Return `word` with its plural and its verb forms."""
    forms = {word + suffix for suffix in SUFFIXES}
    forms |= {word + word[-1] + suffix for suffix in ("ed", "ing")}
    if word.endswith("e"):
        forms.add(word[:-1] + "ing")
    if word.endswith("y"):
        forms |= {word[:-1] + "ies", word[:-1] + "ied"}
    return forms | set(IRREGULAR_FORMS.get(word, "").split())


def has_word_list(text: str, required_words: list[str]) -> bool:
    """Return whether `text` has three of `required_words` in a row, with nothing but commas."""
    word = rf"\b(?:{'|'.join(map(re.escape, required_words))})\b"
    return bool(re.search(rf"{word}(?:\W*,\W*(?:and\W+)?{word}){{2}}", text.lower()))


def gold(prompt: str, completion: str, finished: bool) -> dict[str, float]:
    """Label one answer. All labels are 0 unless it is one finished sentence, and not a list.

    `covers` is the share of the prompt's words that it uses, in any inflection.
    """
    required_words, words = split_words(prompt.rpartition(":")[2]), split_words(completion)
    sentences = [part for part in re.split(r"[.!?\n]+", completion) if split_words(part)]
    is_valid = (
        finished
        and len(sentences) == 1
        and len(words) >= MIN_WORDS
        and len(set(words)) >= MIN_DISTINCT_SHARE * len(words)
        and not has_word_list(completion, required_words)
    )
    used_count = sum(not get_inflections(word).isdisjoint(words) for word in required_words)
    return {
        "covers": is_valid * used_count / len(required_words),
        "concise": is_valid and len(words) <= MAX_CONCISE_WORDS,
        "detailed": is_valid and MIN_DETAILED_WORDS <= len(words) <= MAX_DETAILED_WORDS,
    }
