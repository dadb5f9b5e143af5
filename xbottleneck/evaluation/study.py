"""What a study of many runs hands back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbottleneck.display.markdown import Table, tables_markdown


@dataclass(frozen=True, repr=False)
class Study:
    """A finished study. It prints as its tables, in Markdown.

    Attributes:
        runs: Each run's settings and results. ``pandas.DataFrame(study.runs)`` makes a table.
        tables: The summaries over seeds.
        files: What was written: the tables, the runs as CSV, and any pictures.
    """

    runs: list[dict[str, Any]]
    tables: list[Table]
    files: list[Path]

    def to_dict(self) -> dict[str, Any]:
        tables = {table.title: table.rows for table in self.tables}
        return {"runs": self.runs, "tables": tables, "files": list(map(str, self.files))}

    def __repr__(self) -> str:
        return tables_markdown(self.tables)

    _repr_markdown_ = __repr__
