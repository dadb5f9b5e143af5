"""The table of corrections that a report's page writes.

A few corrected cells cannot show which values a concept has, so the table describes itself: its
last column holds the columns' roles and the concepts, as JSON.
"""

import dataclasses
import json
import re
from typing import Any, NamedTuple

from xbottleneck.base.errors import DataError
from xbottleneck.data.schema import Concept, Concepts
from xbottleneck.data.tables.table import Column, Table

SCHEMA = "xbottleneck_schema"
# The page puts an apostrophe before whatever a spreadsheet would take for a formula.
_GUARD = re.compile(r"^'(?='*[=+\-@])")


class CorrectionsTable(NamedTuple):
    table: Table
    image: str
    label: str
    concepts: Concepts


def corrections_layout(concepts: Concepts) -> dict[str, Any]:
    """What the page needs in order to write the table: its header, and its description."""
    roles = {}
    for role in ("image", "label"):
        roles[role] = role
        while roles[role] in concepts:
            roles[role] += " (of the row)"
    schema = roles | {"concepts": [dataclasses.astuple(concept) for concept in concepts]}
    header = [*roles.values(), *concepts.names, SCHEMA]
    return {"header": header, "schema": json.dumps(schema, ensure_ascii=False)}


def read_corrections(table: Table) -> CorrectionsTable | None:
    """The table with its roles and concepts, if a report wrote it."""
    described = table.find(SCHEMA)
    if described is None:
        return None
    try:
        schema = json.loads(next(iter(described.known)))
        roles = str(schema["image"]), str(schema["label"])
        concepts = Concepts([Concept(*concept) for concept in schema["concepts"]])
    except (KeyError, StopIteration, TypeError, ValueError) as error:
        raise DataError(
            f'{table.name}: column "{SCHEMA}" is not as the report wrote it. Download the '
            "corrections again; or delete that column, and pass concepts=model.concepts."
        ) from error
    columns = [
        Column(_GUARD.sub("", c.name), c.codes, [_GUARD.sub("", t) for t in c.texts], c.named)
        for c in table.columns
        if c is not described
    ]
    return CorrectionsTable(dataclasses.replace(table, columns=columns), *roles, concepts)
