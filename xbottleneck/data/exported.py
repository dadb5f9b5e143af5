"""The tables that Roboflow and Hugging Face put beside the images, one in each split's folder."""

import dataclasses
from collections.abc import Collection

from xbottleneck.base.errors import DataError
from xbottleneck.base.names import as_truth, key, quote_all
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.from_table import Columns
from xbottleneck.data.splits import split_named
from xbottleneck.data.tables.formats import read_text
from xbottleneck.data.tables.headings import LABEL_NAMES, OTHER_LABEL_NAMES
from xbottleneck.data.tables.reading import read_tables
from xbottleneck.data.tables.table import Table

_ROBOFLOW = "_classes.csv"
# Each file, and the column of images by which it is known.
_TABLES = {_ROBOFLOW: "filename", "metadata.csv": "file_name", "metadata.jsonl": "file_name"}


def read_exported(
    finder: ImageFinder, said: Columns, unknown: Collection[str] | None
) -> tuple[Table, Columns] | None:
    """The folder's own table, if it has one with labels; and the roles of its columns."""
    above = {folder for file in finder.files for folder in file.parents}
    folders = sorted(folder for folder in above if folder.is_relative_to(finder.folder))
    for name, image in _TABLES.items():
        files = [folder / name for folder in folders if (folder / name).is_file()]
        if name != _ROBOFLOW:  # other tables are called "metadata" too
            files = [file for file in files if image in read_text(file).casefold()]
        if not files:
            continue
        by_split = {file.parent.name: file for file in files if split_named(file.parent.name)}
        if len(files) > max(len(by_split), 1):
            raise DataError(
                f"There are several tables, {quote_all(files, 3)}, and not one for each split. "
                "Join them, and pass the result as the table."
            )
        table = read_tables(by_split or files[0], finder.folder, unknown)
        said = dataclasses.replace(said, image=said.image or image)
        if name == _ROBOFLOW:
            return table, said if said.label is not None else _with_label_columns(table, said)
        has_label = not (LABEL_NAMES | OTHER_LABEL_NAMES).isdisjoint(map(key, table.names))
        has_class_folders = len(set(finder.classes_of(finder.files)) - {None}) > 1
        if has_label or said.label is not None or not has_class_folders:
            return table, said
    return None


def _with_label_columns(table: Table, said: Columns) -> Columns:
    """Roboflow has a 0/1 column for each class, whether an image has one label or many."""
    columns = [column for column in table.columns if column is not table.find(str(said.image))]
    rows = zip(*(column.cells for column in columns), strict=True)
    is_many = any(sum(as_truth(cell) == 1 for cell in row) > 1 for row in rows)
    many_labels = is_many if said.many_labels is None else said.many_labels
    return dataclasses.replace(said, label=[c.name for c in columns], many_labels=many_labels)
