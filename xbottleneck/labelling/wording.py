"""From the user's concepts, in a list or a file, to the texts that an annotator is given."""

import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.text import key, quote, quote_all, suggest, tidy
from xbottleneck.data.schema import Concept, Concepts, ConceptsLike, check_slot_count
from xbottleneck.data.tables.formats import read_text

WordsLike: TypeAlias = ConceptsLike | str | os.PathLike[str]
Phrases: TypeAlias = Mapping[str, str | Sequence[str]]

TEMPLATE = "a photo of something with {}"
_CONSONANTS, _VOWELS = "bdfgklmnprstvz", "aeiou"


class Words(NamedTuple):
    """Concepts, and the phrasings that the user gave for some of their slots."""

    concepts: Concepts
    phrases: dict[str, list[str]]


def as_words(given: WordsLike, known: Concepts, phrases: Phrases | None = None) -> Words:
    """Parse the concepts. A bare name that is among the ``known`` ones keeps its values there."""
    words = read_words(Path(given)) if isinstance(given, str | os.PathLike) else None
    listed = words.concepts if words else Concepts(given)  # type: ignore[arg-type]
    if not listed or listed.is_unnamed:
        raise UsageError('Name the concepts in words, as in ["a red crown", "a hooked bill"].')
    concepts = Concepts([known[c.name] if c in known and not c.values else c for c in listed])
    names = {key(_tight(name)): name for concept in concepts for name in _worded(concept)}
    found = {}
    for name, texts in {**(words.phrases if words else {}), **(phrases or {})}.items():
        if key(_tight(name)) not in names:
            raise UsageError(
                f"There are phrases for {quote(name)}, which is neither a yes/no concept nor "
                f"CONCEPT=VALUE.{suggest(name, list(names.values()))}"
            )
        found[names[key(_tight(name))]] = _texts(f"The phrases for {quote(name)}", texts)
    return Words(concepts, found)


def _tight(name: str) -> str:
    return "=".join(part.strip() for part in str(name).split("="))


def _worded(concept: Concept) -> tuple[str, ...]:
    return (concept.name,) if concept.is_yes_no else concept.slots


def _texts(what: str, given: object) -> list[str]:
    texts: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not (texts and all(isinstance(text, str) and text.strip() for text in texts)):
        raise UsageError(f"{what} must be some text, or a list of texts; got {given!r}.")
    return texts


def read_words(path: Path) -> Words:
    """A line is ``NAME`` or ``NAME = VALUE, VALUE``. One name or value can end in ``| PHRASE``."""
    if not path.expanduser().is_file():
        raise UsageError(
            f"There is no file {quote(path)}. Give a text file with a concept on each line, or "
            f"a list such as [{quote(path)}]."
        )
    values: dict[str, dict[str, str]] = {}
    slots = 0
    names: dict[str, str] = {}
    phrases: dict[str, list[str]] = {}
    for number, line in enumerate(read_text(path.expanduser()).splitlines(), start=1):
        head, *others = (tidy(part) for part in line.split("|"))
        if head.startswith("#") or not tidy(line):
            continue
        name, equals, rest = (part.strip() for part in head.partition("="))
        own = [value.strip() for value in rest.split(",") if value.strip()]
        if not name or (equals and not own) or (any(others) and len(own) > 1):
            raise DataError(
                f"{path}, line {number}: {quote(line)} is none of NAME, NAME | PHRASE, "
                "NAME = VALUE, VALUE and NAME = VALUE | PHRASE."
            )
        name = names.setdefault(key(name), name)
        slots -= (len(values[name]) or 1) if name in values else 0
        had = values.setdefault(name, {})
        for value in own:
            had.setdefault(key(value), value)
        check_slot_count(slots := slots + (len(had) or 1))
        if any(others):
            phrases.setdefault("=".join([name, *own]), []).extend(filter(None, others))
    if not values:
        raise DataError(f"{path} names no concept. Write one on each line.")
    return Words(
        Concepts({name: list(own.values()) or None for name, own in values.items()}), phrases
    )


def check_templates(template: str | Sequence[str]) -> list[str]:
    templates = _texts("template", template)
    if lacking := [text for text in templates if "{}" not in text]:
        raise UsageError(
            f'A template needs {{}} where the phrase goes, as in "a photo of a bird with {{}}"; '
            f"got {quote_all(lacking)}."
        )
    return templates


def as_questions(concepts: Concepts) -> Concepts:
    """The concepts as an annotator sees them: every yes/no question has one slot."""
    return Concepts([Concept(c.name, None, c.group) if c.is_yes_no else c for c in concepts])


def slot_phrases(words: Words) -> list[list[str]]:
    """For each slot of `as_questions`: the user's phrasings, or else its name in plain words."""
    found = []
    for concept in as_questions(words.concepts):
        for slot, value in zip(concept.slots, concept.values or [""], strict=True):
            # "crown_colour::red" and "crown_colour=red" both read "red crown colour".
            parts = [*concept.name.split("::"), value]
            found.append(words.phrases.get(slot, [tidy(" ".join(parts[::-1]).replace("_", " "))]))
    return found


def meaningless_phrases(count: int, seed: int) -> list[list[str]]:
    """Phrases of two made-up words, such as "bakuzo limera"."""
    draw = random.Random(seed).choice

    def word() -> str:
        return "".join(draw(_CONSONANTS) + draw(_VOWELS) for _ in range(3))

    return [[f"{word()} {word()}"] for _ in range(count)]


def fill(templates: Sequence[str], phrases: Sequence[str]) -> list[str]:
    return [template.replace("{}", phrase) for template in templates for phrase in phrases]
