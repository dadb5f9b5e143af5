"""The table of corrections that a report's page writes.

A few corrected cells cannot show which values a concept has, so the table describes itself: its
last column holds the columns' roles and the concepts, as JSON.
"""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from xbottleneck.base.errors import DataError
from xbottleneck.base.names import key
from xbottleneck.data.schema import Concept, Concepts
from xbottleneck.data.tables.table import Column, Table

SCHEMA = "xbottleneck_schema"
# The page puts an apostrophe before whatever a spreadsheet would take for a formula.
_GUARD = re.compile(r"^'(?='*[=+\-@])")


class CorrectionsTable(NamedTuple):
    """With many labels, ``label`` lists their columns, and ``label_names`` their names."""

    table: Table
    image: str
    label: str | list[str]
    concepts: Concepts
    label_names: list[str]


def corrections_layout(concepts: Concepts, labels: Sequence[str] | None = None) -> dict[str, Any]:
    """What the page needs in order to write the table: its header, and its description.

    Args:
        labels: If an image has many, their names. Each gets a column of 0 and 1.
    """
    taken = set(map(key, [*concepts.names, SCHEMA]))

    def column(name: str) -> str:
        while key(name) in taken:
            name += " (of the row)"
        taken.add(key(name))
        return name

    columns = [column(name) for name in labels or ["label"]]
    schema: dict[str, Any] = {"image": column("image")}
    schema |= (
        {"labels": dict(zip(labels, columns, strict=True))} if labels else {"label": columns[0]}
    )
    schema["concepts"] = [dataclasses.astuple(concept) for concept in concepts]
    header = [schema["image"], *columns, *concepts.names, SCHEMA]
    return {"header": header, "schema": json.dumps(schema, ensure_ascii=False)}


def read_corrections(table: Table) -> CorrectionsTable | None:
    """The table with its roles and concepts, if a report wrote it."""
    described = table.find(SCHEMA)
    if described is None:
        return None
    try:
        schema = json.loads(next(iter(described.known)))
        image, labels = str(schema["image"]), dict(schema.get("labels", {}))
        label = list(map(str, labels.values())) or str(schema["label"])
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
    table = dataclasses.replace(table, columns=columns)
    return CorrectionsTable(table, image, label, concepts, list(labels))
