"""Reading ``allow=``, and the file of marks that a user downloads from an audit's page."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

from xbottleneck.base.errors import DataError, UsageError, first_line, parse_json
from xbottleneck.base.text import key, quote, quote_all, repeated, suggest
from xbottleneck.models.task import find_class
from xbottleneck.swaps.cue import PATTERN, SPOT

FORMAT, VERSION = "xbottleneck-patterns", 2
SHORTCUT, FINE = "shortcut", "fine"

AllowLike: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Marks(NamedTuple):
    """A reader's marks. Each is `SHORTCUT` or `FINE`.

    Attributes:
        audit: The `Audit.identity`, which the patterns' ids belong to.
        names: The name that the reader gave to each pattern id.
        patterns: The mark of each pattern id.
        findings: The mark of each cue and class. The class is None for the small classes' test.
        has_findings: False for version 1, whose page could not mark findings.
    """

    audit: str
    names: dict[int, str]
    patterns: dict[int, str]
    findings: dict[tuple[str, str | None], str]
    has_findings: bool

    @classmethod
    def read(cls, given: str | os.PathLike[str]) -> Self:
        path = Path(given).expanduser()
        try:
            content = parse_json(path.read_bytes())
            if content["format"] != FORMAT or content["version"] not in range(1, VERSION + 1):
                found = json.dumps([content["format"], content["version"]])
                raise ValueError(f"its format and version {found} are unknown; upgrade xbottleneck")
            return cls._of(content)
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise DataError(f"{path} is not a file of marks from a report: {cause}.") from error

    @classmethod
    def _of(cls, content: dict[str, Any]) -> Self:
        is_first, patterns = content["version"] == 1, content["patterns"]
        findings = [] if is_first else content["findings"]
        names = {one["id"]: _checked(one, "name", str | None) for one in patterns}
        if is_first:
            marked = (p for p in patterns if _checked(p, "irrelevant", bool, "true or false"))
            marks = {one["id"]: SHORTCUT for one in marked}
        else:
            marks = {one["id"]: _mark(one) for one in patterns if one["mark"] is not None}
        if twice := repeated(map(_title, patterns + findings)):
            raise ValueError(f"it has {twice} twice")
        tests = {
            (_checked(one, "cue", str), _checked(one, "class", str | None)): _mark(one)
            for one in findings
        }
        given = {index: name for index, name in names.items() if name}
        return cls(content["audit"], given, marks, tests, not is_first)


def _title(entry: dict[str, Any]) -> str:
    if "id" in entry:
        return f"pattern {quote(entry['id'])}"
    return f"{quote(entry['cue'])} for {quote(entry['class'])}"


def _checked(entry: dict[str, Any], name: str, kind: Any, wanted: str = "text") -> Any:
    if not isinstance(entry[name], kind):
        raise ValueError(f'{_title(entry)} has "{name}": {json.dumps(entry[name])}, not {wanted}')
    return entry[name]


def _mark(entry: dict[str, Any]) -> str:
    if (mark := entry["mark"]) not in (SHORTCUT, FINE):
        given = json.dumps(mark)
        raise ValueError(f'{_title(entry)} has "mark": {given}, not "shortcut" or "fine"')
    return mark


class Allowed:
    """The parsed ``allow=`` argument. Each entry is a cue, ``"cue:class"``, or a file of marks.

    A file's marks on patterns and on spots apply only to the audit that the file came from.

    Attributes:
        marked: The cues and classes that files mark as fine.
        spot_shortcuts: The classes whose spot is marked as a shortcut, after `take_spots`.
    """

    def __init__(
        self, given: AllowLike, cues: list[str], classes: list[str], option: str = "allow"
    ) -> None:
        entries = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        self._whole: set[str] = set()
        self._tests: set[tuple[str, int | None]] = set()
        self._patterns: set[tuple[str, int]] = set()
        self.marked: list[tuple[str, str | None]] = []
        self.spot_shortcuts: set[int] = set()
        self._spots: list[tuple[str, str, str]] = []
        self._classes = classes
        for entry in entries:
            for cue, name in self._parts(entry, cues, option):
                if name == "":
                    self._whole.add(key(cue))
                else:
                    self._tests.add((key(cue), None if name is None else find_class(name, classes)))

    def _parts(self, entry: Any, cues: list[str], option: str) -> list[tuple[str, str | None]]:
        # A cue's name and a class's may both hold a colon.
        text = entry if isinstance(entry, str) else ""
        for at in reversed([at for at, mark in enumerate(f"{text}:") if mark == ":"]):
            if key(text[:at]) in map(key, cues):
                return [(text[:at], text[at + 1 :])]
        if option == "allow" and (isinstance(entry, os.PathLike) or key(text).endswith(".json")):
            marks = Marks.read(entry)
            self._patterns |= {(marks.audit, n) for n, one in marks.patterns.items() if one == FINE}
            fine = [test for test, mark in marks.findings.items() if mark == FINE]
            self.marked += (fine := [test for test in fine if key(test[0]) not in (PATTERN, SPOT)])
            spots = (
                (name, mark) for (cue, name), mark in marks.findings.items() if key(cue) == SPOT
            )
            self._spots += [(marks.audit, name, mark) for name, mark in spots if name is not None]
            return fine
        raise UsageError(
            f'{option} takes cues, or "cue:class"; got {quote(entry)}. The cues are '
            f"{quote_all(cues)}.{suggest(entry, cues)}"
        )

    def patterns_of(self, audit: str) -> list[int]:
        """The ids that files mark as fine, in the audit of this identity."""
        return sorted(index for own, index in self._patterns if own == audit)

    def take_spots(self, audit: str) -> None:
        """Apply the marks on spots that were made on the page of the audit of this identity."""
        for _, name, mark in (one for one in self._spots if one[0] == audit):
            if mark == FINE:
                self._tests.add((SPOT, find_class(name, self._classes)))
                self.marked.append((SPOT, name))
            else:
                self.spot_shortcuts.add(find_class(name, self._classes))

    def has_whole(self, cue: str) -> bool:
        return key(cue) in self._whole

    def has(self, cue: str, class_index: int | None) -> bool:
        return self.has_whole(cue) or (key(cue), class_index) in self._tests
