"""Where named places, such as the beak, are in some of a data set's images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeAlias

import torch
from torch import Tensor

from xbottleneck.backbone import Pipeline
from xbottleneck.base.errors import DataError
from xbottleneck.base.names import key, quote
from xbottleneck.data.images import image_size, unturned
from xbottleneck.data.inputs import ImageFiles, Inputs, require_box

# For an image and a place: its points, or none if a person looked and could not see it.
Clicks: TypeAlias = dict[tuple[Path, str], list[tuple[float, float]]]


@dataclass(frozen=True, eq=False)
class Points:
    """M points. A place that is a region has several in one image.

    Attributes:
        places: The places' names.
        rows: M: each point's row in the data, and
        indices: M: its place.
        xy: M×2, in the pixels of the original, upright image. NaN where the place is not seen.
    """

    places: list[str]
    rows: Tensor
    indices: Tensor
    xy: Tensor

    @classmethod
    def of(cls, clicks: Clicks, paths: Sequence[Path]) -> Self:
        position = {path: row for row, path in enumerate(paths)}
        names = {key(place): place for _, place in reversed(clicks)}
        places = list(dict.fromkeys(names[key(place)] for _, place in clicks))
        found = []
        for (path, place), points in clicks.items():
            if path not in position:
                raise DataError(f"There are points on {path}, which is not in the data.")
            _check_inside(path, place, points)
            start = position[path], places.index(names[key(place)])
            found += [(*start, *point) for point in points or [(torch.nan, torch.nan)]]
        table = torch.tensor(found, dtype=torch.float64)
        xy = table[:, 2:].float()
        if len(seen := xy[~xy.isnan()]) and seen.max() <= 1:
            raise DataError("The points all lie from 0 to 1, but they must be in pixels.")
        return cls(places, table[:, 0].long(), table[:, 1].long(), xy)

    def on_inputs(self, inputs: Inputs, preprocessing: Pipeline) -> Tensor:
        """M×2, as shares of the model's input. Those outside its crop are not from 0 to 1."""
        rows, xy = self.rows.tolist(), self.xy
        boxes = {row: require_box(inputs, row, preprocessing) for row in set(rows)}
        if isinstance(inputs, ImageFiles) and inputs.decoding.mode == "pillow":
            points = zip(rows, xy.tolist(), strict=True)
            xy = torch.tensor([unturned(inputs.paths[row], *at) for row, at in points]).view(-1, 2)
        box = torch.tensor([boxes[row] for row in rows]).view(-1, 4)
        return (xy - box[:, :2]) / (box[:, 2:] - box[:, :2])

    def indices_among(self, places: Sequence[str]) -> Tensor:
        """M: each point's place as an index into other places, or -1."""
        position = {key(name): at for at, name in enumerate(places)}
        return torch.tensor([position.get(key(name), -1) for name in self.places])[self.indices]

    def within(self, rows: Tensor) -> Self:
        """Those in some rows."""
        kept = torch.isin(self.rows, rows)
        return type(self)(self.places, self.rows[kept], self.indices[kept], self.xy[kept])


def _check_inside(path: Path, place: str, points: list[tuple[float, float]]) -> None:
    width, height = image_size(path)
    for x, y in points:
        if not (0 <= x <= width and 0 <= y <= height):
            raise DataError(
                f"The point ({x:g}, {y:g}) for {quote(place)} is outside {path}, which is "
                f"{width}×{height}. Points are in the pixels of the original, upright image."
            )
