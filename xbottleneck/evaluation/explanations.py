"""What `explain` hands back for a folder or a list."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from xbottleneck.base.errors import UsageError
from xbottleneck.base.names import printable, quote, suggest
from xbottleneck.base.outputs import Output
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.text import percent, table_text
from xbottleneck.data.finder import relative_names
from xbottleneck.display.canvas import picture_output
from xbottleneck.display.markdown import records_csv

T = TypeVar("T")
_MOST_IN_REPR = 20


class Row(NamedTuple):
    """One result in the table. ``brief`` is printed, with its floats as percentages."""

    brief: dict[str, Any]
    rest: dict[str, Any]


class Explanations(Sequence[T]):
    """A result for each image, by position or by name. It prints as one table.

    Only a few numbers are kept of each image. A result's picture and maps are made when they are
    first read, from the image and the model, which must not have changed meanwhile.

    Attributes:
        names: Each image's path in the folder or as it was given, or else ``"input 3"``.
        notes: What to know before believing any of them.
    """

    def __init__(
        self,
        names: list[str],
        makers: list[Callable[[], T]],
        row: Callable[[T], Row],
        notes: list[str],
    ) -> None:
        self.names, self.notes, self._makers, self._row = names, notes, makers, row

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice):
            return Explanations(self.names[which], self._makers[which], self._row, self.notes)
        if isinstance(which, str | os.PathLike):
            if (name := str(which)) not in self.names:
                raise UsageError(f"There is no image {quote(name)}.{suggest(name, self.names)}")
            which = self.names.index(name)
        return self._makers[which]()

    def _records(self, brief: bool = False) -> Iterator[dict[str, Any]]:
        for name, row in zip(self.names, map(self._row, self), strict=True):
            yield {"image": name} | row.brief | ({} if brief else row.rest)

    def to_frame(self) -> pd.DataFrame:
        """The table, with more columns than are printed."""
        return pd.DataFrame(self._records())

    def to_csv(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write `to_frame`, with absolute paths made relative to the folder that holds them all.

        Text that a spreadsheet would take for a formula gets an apostrophe.
        """
        output = table_output(path, overwrite)
        pairs = zip(self._records(), relative_names(list(map(Path, self.names))), strict=True)
        text = records_csv([record | {"image": name} for record, name in pairs])
        return output.write_text(text, "utf-8-sig")  # the byte-order mark is for Excel

    def plot(
        self, folder: str | os.PathLike[str], *, overwrite: bool = False, progress: bool = True
    ) -> list[Path]:
        """Write each result's picture to a folder, named by its row in the table and its image."""
        folder, digits = check_folder(folder), len(str(len(self)))
        files = [
            picture_output(folder / f"{at:0{digits}}-{Path(name).stem[:60]}.png", overwrite).path
            for at, name in enumerate(self.names, 1)
        ]
        with progress_bar("Drawing", len(self), progress) as bar:
            for at, file in enumerate(files):
                self[at].plot(file, overwrite=overwrite)
                bar.advance()
        return files

    def to_dict(self) -> dict[str, Any]:
        """Each result's own ``to_dict``, with its ``image``, ready for JSON."""
        each: Iterator[tuple[str, Any]] = zip(self.names, self, strict=True)
        return {"results": [{"image": n} | one.to_dict() for n, one in each], "notes": self.notes}

    def __str__(self) -> str:
        return self._text(len(self))

    def __repr__(self) -> str:
        return self._text(_MOST_IN_REPR)

    def _text(self, most: int) -> str:
        if not (records := list(self[:most]._records(brief=True))):
            return "No images."
        rows = [list(records[0]), *([_cell(v) for v in record.values()] for record in records)]
        rates = {at for at, value in enumerate(records[0].values()) if isinstance(value, float)}
        more = [f"  ... and {len(self) - most:,} more"] if len(self) > most else []
        return "\n".join([table_text(rows, rates), *more, "", *self.notes]).rstrip()


def table_output(path: str | os.PathLike[str], overwrite: bool) -> Output:
    target = Path(path).expanduser()
    if target.suffix.lower() != ".csv" or target.is_dir():
        raise UsageError(f"The table is written as CSV, so name a .csv file; got {target}.")
    return Output(target, "table of explanations", overwrite)


def check_folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser()
    if folder.is_file() or folder.suffix.lower() in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise UsageError(f"Each image gets a picture of its own, so name a folder; got {folder}.")
    return folder


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return percent(value) if isinstance(value, float) or value is None else printable(value)
