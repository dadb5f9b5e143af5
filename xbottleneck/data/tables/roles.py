"""Which column names the images, which the classes, and which the splits."""

from collections.abc import Collection, Sequence

from xbottleneck.base.errors import DataError
from xbottleneck.base.names import as_number, key, quote, quote_all
from xbottleneck.data.finder import ImageFinder, has_image_suffix
from xbottleneck.data.splits import split_named
from xbottleneck.data.tables.table import IMAGE_WORDS, LABEL_NAMES, Column, Table

_OTHER_LABEL_NAMES = frozenset(
    {"target", "category", "species", "diagnosis", "y", "class id", "label id", "class label"}
)
_SAMPLE = 200


def _sample(column: Column) -> list[str]:
    texts = list(column.known)
    return texts[:: max(1, len(texts) // _SAMPLE)]


def _mostly(flags: Sequence[object]) -> bool:
    return sum(map(bool, flags)) > len(flags) / 2


def _sounds_like_images(column: Column) -> bool:
    words = set(key(column.name).split()) - {"name", "id"}
    return bool(words) and words <= IMAGE_WORDS


def image_columns(table: Table, finder: ImageFinder, chosen: str | None) -> list[Column]:
    """The column to find images by, then any that only repeat it. Empty for a per-class table."""
    with_suffix = [c for c in table.columns if _mostly([has_image_suffix(t) for t in _sample(c)])]
    if chosen is not None:
        column = table.column(chosen)
        return [column, *(c for c in with_suffix if c is not column)]
    if any(has_image_suffix(name) for name in table.names):
        raise DataError(
            f"{table.name} starts with an image's name, so it has no header. "
            "Add a first row that names the columns."
        )
    candidates = with_suffix or [
        c
        for c in table.columns
        if (c.named or not all(as_number(text) is not None for text in _sample(c)))
        and (len(c.known) > len(table) / 2 or _sounds_like_images(c))
    ]
    found = [c for c in candidates if _mostly([finder.find(text) for text in _sample(c)])]
    if not found:
        return with_suffix or [c for c in candidates if _sounds_like_images(c)][:1]
    # Of two columns for the same files, the one with folders in it is the less ambiguous.
    found.sort(key=lambda column: -sum(map(len, _sample(column))) / len(_sample(column)))
    if not _agree(found, finder):
        preferred = [column for column in found if _sounds_like_images(column)]
        if not preferred or not _agree(preferred, finder):
            raise DataError(
                f"{table.name}: the columns {quote_all(c.name for c in found)} name different "
                "images. Choose one with image=."
            )
        found = preferred
    return found + [column for column in with_suffix if column not in found]


def _agree(columns: Sequence[Column], finder: ImageFinder) -> bool:
    if len(columns) == 1:
        return True
    rows = range(0, len(columns[0].codes), max(1, len(columns[0].codes) // _SAMPLE))
    matches = ([set(finder.find(c.texts[c.codes[row]])) for c in columns] for row in rows)
    return all(set.intersection(*files) for files in matches if all(files))


def label_columns(
    table: Table, free: Sequence[Column], chosen: str | None, folders: Collection[str]
) -> list[Column]:
    """The class column, then any that only repeat it. Empty if there is none to be seen.

    Args:
        free: The columns that have no role yet.
        folders: The names of the folders that the images lie in.
    """
    usual = [c for c in free if key(c.name) in LABEL_NAMES]
    other = [c for c in free if key(c.name) in _OTHER_LABEL_NAMES]
    if chosen is not None:
        best = table.column(chosen)
    else:
        folder_keys = set(map(key, folders))
        as_folders = [
            c
            for c in free
            if len(folder_keys) > 1
            and len(folder_keys & set(map(key, c.known))) > max(len(folder_keys), len(c.known)) / 2
            and (c.named or any(as_number(text) is None for text in c.known))
        ]
        candidates = usual or [c for c in other if c in as_folders] or as_folders or other
        if not candidates:
            return []
        if not all(_one_to_one(candidates[0], column) for column in candidates[1:]):
            raise DataError(
                f"{table.name}: each of {quote_all(c.name for c in candidates)} could be the "
                "class. Choose one with label=."
            )
        twins = [c for c in usual if c not in candidates and _one_to_one(candidates[0], c)]
        best = min(candidates + twins, key=lambda c: all(as_number(t) is not None for t in c.known))
    # As a concept, the class under another name would hand the model its answer.
    return [best, *(c for c in usual + other if c is not best and _one_to_one(best, c))]


def _one_to_one(first: Column, second: Column) -> bool:
    keys = [[key(text) for text in column.texts] for column in (first, second)]
    codes = set(zip(first.codes.tolist(), second.codes.tolist(), strict=True))
    pairs = {(keys[0][a], keys[1][b]) for a, b in codes}
    return len(pairs) == len(set(keys[0])) == len(set(keys[1]))


def split_column(table: Table, free: Sequence[Column]) -> Column | None:
    found = [
        column
        for column in free
        if key(column.name) == "split"
        or sum(n for text, n in column.known.items() if split_named(text)) > len(table) / 2
    ]
    if len(found) > 1 and table.splits is None:
        raise DataError(
            f"{table.name}: both {quote(found[0].name)} and {quote(found[1].name)} look like the "
            "split. Remove one."
        )
    return found[0] if found else None
