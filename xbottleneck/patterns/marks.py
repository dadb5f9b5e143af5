"""The file in which the report's page writes a reader's names and marks for patterns."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from xbottleneck.base.errors import DataError, first_line
from xbottleneck.base.limits import parse_json
from xbottleneck.base.names import quote, repeated
from xbottleneck.patterns.results import Pattern

if TYPE_CHECKING:
    from xbottleneck.patterns.model import Audit

FORMAT, VERSION = "xbottleneck-patterns", 1


def read_marks(audit: Audit, path: Path) -> list[Pattern]:
    """Give the audit the file's names. Returns the patterns that it marks as irrelevant."""
    try:
        content = parse_json(path.read_bytes())
        is_ours = content["format"] == FORMAT and content["version"] <= VERSION
        marks = [(one["id"], one["name"], one["irrelevant"]) for one in content["patterns"]]
        is_same = content["audit"] == audit.identity
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"{path} is not a file of patterns from a report: {first_line(error)}."
        ) from error
    if not is_ours:
        raise DataError(f"{path} is not in a format that this version reads. Upgrade xbottleneck.")
    if not is_same:
        raise DataError(f"{path} is about another audit. Load the one that its report came from.")
    for index, name, is_irrelevant in marks:
        if not isinstance(is_irrelevant, bool):
            raise DataError(
                f'{path}: pattern {quote(index)} has "irrelevant": {json.dumps(is_irrelevant)}. '
                "Write true or false, with no quotation marks."
            )
        if not isinstance(name, str | None):
            raise DataError(f'{path}: the "name" of pattern {quote(index)} must be text.')
    if twice := repeated(str(index) for index, _, _ in marks):
        raise DataError(f"{path} has pattern {quote(twice)} twice. Keep one.")
    for index, name, _ in marks:
        if name:
            audit.pattern(index).name = name
    return [audit.pattern(index) for index, _, is_irrelevant in marks if is_irrelevant]
