"""Typing mistakes: a rare cell that is one keystroke from a common one."""

import re
from collections import Counter

from rapidfuzz.distance import OSA

from xbottleneck.base.names import key
from xbottleneck.data.tables.table import Column


def find_slip(column: Column) -> tuple[str, str] | None:
    """A rare text that is one keystroke from a common one, and the common one."""
    counts: Counter[str] = Counter()
    for text, count in column.known.items():
        counts[key(text)] += count
    rare = [word for word, count in counts.items() if count <= max(2, counts.total() / 500)]
    common = counts.most_common(50)
    for word in rare[:1000]:
        for usual, count in common:
            if count >= 4 * counts[word] and _is_slip(word, usual):
                written = {key(text): text for text in column.known}
                return written[word], written[usual]
    return None


def one_slip_apart(first: str, second: str) -> bool:
    """Whether one letter dropped, added or changed, or two swapped, makes one the other."""
    return OSA.distance(first, second, score_cutoff=1) == 1


def _is_slip(word: str, usual: str) -> bool:
    if re.sub(r"[\s.,;:!*'\"-]", "", word) == re.sub(r"[\s.,;:!*'\"-]", "", usual):
        return not re.search(r"\d|-$", word + " " + usual) and not word.endswith("-")
    # "type a" and "type b", or "grade 1" and "grade 2", differ on purpose.
    differing = [part for part in usual.split() if part not in word.split()]
    spelt_out = all(len(part) > 2 and part.isalpha() for part in "-".join(differing).split("-"))
    return spelt_out and not re.search(r"\d", word) and one_slip_apart(word, usual)
