"""A table of points: image, place, x and y."""

from xbottleneck.base.errors import DataError
from xbottleneck.base.names import as_number, as_truth, key, quote, tidy
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.points import Clicks
from xbottleneck.data.tables.slips import find_slip
from xbottleneck.data.tables.table import Column, Table


def read_points(table: Table, finder: ImageFinder) -> Clicks:
    """A row with no x and y, or with 0 under ``visible``, says that the place cannot be seen."""
    image, place, x, y = map(table.column, ("image", "place", "x", "y"))
    visible = table.find("visible")
    _require_one_spelling(table, place)
    clicks: Clicks = {}
    for row, (name, where) in enumerate(zip(image.cells, place.cells, strict=True)):
        if len(found := finder.find(name)) != 1:
            problem = finder.why_not_found(name, found)
            raise DataError(f"{table.where(row)}: column {quote(image.name)} {problem}.")
        if not where:
            raise DataError(f"{table.where(row)}: column {quote(place.name)} is empty.")
        points = clicks.setdefault((found[0], tidy(where)), [])
        is_hidden = visible is not None and as_truth(visible.cells[row]) == 0
        if not (is_hidden or (x.is_unknown(x.cells[row]) and y.is_unknown(y.cells[row]))):
            points.append((_number(table, x, row), _number(table, y, row)))
    return clicks


def _require_one_spelling(table: Table, place: Column) -> None:
    """A stray full stop or a slip would make a place of its own."""
    first: dict[str, str] = {}
    for text, _ in sorted(place.known.items(), key=lambda item: -item[1]):
        usual = first.setdefault(key(text).strip(".,;:!?*'\" "), text)
        if key(usual) != key(text):
            raise DataError(f"{table.cell(place, text)}. Did you mean {quote(usual)}?")
    if slip := find_slip(place):
        raise DataError(f"{table.cell(place, slip[0])}. Did you mean {quote(slip[1])}?")


def _number(table: Table, column: Column, row: int) -> float:
    number = as_number(column.cells[row])
    if number is None:
        raise DataError(
            f"{table.where(row)}: column {quote(column.name)} has {quote(column.cells[row])}; it "
            "takes a number of pixels. For a place that is not seen, leave both x and y empty."
        )
    return number
