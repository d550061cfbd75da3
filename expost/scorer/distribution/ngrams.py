"""Hashed n-grams of a batch of texts, and their document frequencies."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple, Self
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from expost.stats.arrays import Floats, Ints

Hashes = NDArray[np.uint32]

# In UTF-8: a run of letters and digits of 1 or 2 bytes each, one longer character (such as a
# Chinese one), or one punctuation mark.
WORD = re.compile(rb"[a-z0-9\x80-\xdf]+|[\xe0-\xff][\x80-\xbf]*|\S")
# All numbers count as one word, since a new amount or order number is no sign of anything.
NUMBER = re.compile(r"[0-9]+")
# Maps letters and continuation bytes to one value, so that only punctuation and scripts differ.
SYMBOL_CLASSES = bytes.maketrans(bytes([*range(97, 123), *range(128, 192)]), b"a" * (26 + 64))
# An n-gram of fewer prompt groups is not stored, so the counts reveal no single prompt's text.
MIN_GROUP_COUNT = 2
HASH_MULTIPLIER = np.uint32(0x9E3779B1)


class Feature(IntEnum):
    """A kind of n-gram. A text has one rarity per feature."""

    WORD = 0
    WORD_PAIR = 1
    BYTE_TRIGRAM = 2
    SYMBOL = 3
    START = 4
    END = 5


class Ngrams(NamedTuple):
    """The n-grams of a batch of texts.

    Attributes:
        hashes: One per occurrence.
        cells: Per occurrence, `text_index * len(Feature) + feature`.
        word_counts: Per text, its number of words.
        distinct_word_counts: Per text, its number of distinct words.
    """

    hashes: Hashes
    cells: Ints
    word_counts: Ints
    distinct_word_counts: Ints


def extract_ngrams(texts: Sequence[str]) -> Ngrams:
    """Return the n-grams of one or more `texts`. Only `START` and `END` depend on case."""
    stripped = [NUMBER.sub("0", text.strip()) for text in texts]
    lowercase = [text.lower().encode(errors="replace") for text in stripped]
    words = [WORD.findall(text) for text in lowercase]
    word_hashes = np.fromiter(map(crc32, chain.from_iterable(words)), np.uint32)
    word_owners = _list_owners(words)
    is_pair = word_owners[1:] == word_owners[:-1]

    codes = np.frombuffer(b"".join(lowercase), np.uint8).astype(np.uint32)
    byte_owners = _list_owners(lowercase)
    is_trigram = byte_owners[2:] == byte_owners[:-2]
    symbols = [bytes(set(text.translate(SYMBOL_CLASSES))) for text in lowercase]
    starts = [text[:length] for text in stripped for length in (1, 2, 3)]
    text_indices = np.arange(len(texts))

    hashes_and_owners: dict[Feature, tuple[NDArray[Any], Ints]] = {
        Feature.WORD: (word_hashes, word_owners),
        Feature.WORD_PAIR: (
            (word_hashes[:-1] * HASH_MULTIPLIER + word_hashes[1:])[is_pair],
            word_owners[1:][is_pair],
        ),
        Feature.BYTE_TRIGRAM: (
            (codes[:-2] << 16 | codes[1:-1] << 8 | codes[2:])[is_trigram],
            byte_owners[2:][is_trigram],
        ),
        Feature.SYMBOL: (np.frombuffer(b"".join(symbols), np.uint8), _list_owners(symbols)),
        Feature.START: (hash_texts(starts), text_indices.repeat(3)),
        Feature.END: (hash_texts([text[-1:] for text in stripped]), text_indices),
    }
    hashes, cells = [], []
    for feature, (values, owners) in hashes_and_owners.items():
        hashes.append(values ^ np.uint32(feature << 24))
        cells.append(owners * len(Feature) + int(feature))
    return Ngrams(
        np.concatenate(hashes),
        np.concatenate(cells),
        np.array([len(text_words) for text_words in words]),
        np.array([_count_distinct_words(*pair) for pair in zip(texts, words, strict=True)]),
    )


def _count_distinct_words(text: str, words: list[bytes]) -> int:
    """Count the distinct `words` of `text`, with each of its different numbers as one more."""
    distinct_count = len(set(words)) + max(0, len(set(NUMBER.findall(text))) - 1)
    return min(distinct_count, len(words))


def hash_texts(texts: Sequence[str]) -> Hashes:
    """Return a 32-bit hash of each of `texts`."""
    return np.array([crc32(text.encode(errors="replace")) for text in texts], dtype=np.uint32)


def _list_owners(sequences: Sequence[Sequence[object]]) -> Ints:
    """Return, for each element of the concatenated `sequences`, the index of its sequence."""
    return np.arange(len(sequences)).repeat([len(sequence) for sequence in sequences])


@dataclass(frozen=True)
class NgramCounts:
    """For each of the sorted `hashes`, the number of prompt groups that contain its n-gram."""

    hashes: Hashes
    counts: NDArray[np.uint32]

    @classmethod
    def from_ngrams(cls, ngrams: Ngrams, group_indices: Ints) -> Self:
        """Count `ngrams`, whose texts belong to the prompt groups `group_indices`."""
        groups = group_indices[ngrams.cells // len(Feature)]
        keys = np.sort(ngrams.hashes.astype(np.uint64) << 32 | groups.astype(np.uint64))
        distinct_keys = keys[np.diff(keys, append=np.uint64(2**64 - 1)) > 0]
        hashes, counts = np.unique(distinct_keys >> 32, return_counts=True)
        is_stored = counts >= MIN_GROUP_COUNT
        return cls(hashes[is_stored].astype(np.uint32), counts[is_stored].astype(np.uint32))

    def get_counts(self, hashes: Hashes) -> Floats:
        """Return the count of each of `hashes`, which is 0 if it is not stored."""
        if not len(self.hashes):
            return np.zeros(len(hashes))
        indices = np.searchsorted(self.hashes[:-1], hashes)
        return np.where(self.hashes[indices] == hashes, self.counts[indices], 0.0)
