"""An audit's images: cutting crops from them, and keeping a few of them in a saved audit."""

import io
import math
from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.data.inputs import Inputs, Item, digest
from xbottleneck.data.pictures import as_picture
from xbottleneck.patterns.findings import Spot

Box = tuple[int, int, int, int]

# A crop's side, as a share of the shorter side of the model's input; and its picture's, in pixels.
_CROP = 0.36
_LEAST_SHOWN, _MOST_SHOWN = 96, 256
_MOST_LOSSLESS = 96 * 96 * 3


class Album:
    """It reads an image only when it is asked for, so an audit holds none in memory."""

    def __init__(self, inputs: Inputs, backbone: Backbone) -> None:
        self.inputs, self._backbone = inputs, backbone

    def __deepcopy__(self, memo: object) -> "Album":
        return self

    def available(self) -> Tensor:
        """The rows that can be read: all of them, or those that a saved audit kept."""
        is_kept = isinstance(self.inputs, KeptImages)
        return self.inputs.tensors["rows"] if is_kept else torch.arange(len(self.inputs))  # type: ignore[attr-defined]

    def _picture(self, row: int) -> Image.Image:
        item = self.inputs[row]
        picture = as_picture(self._backbone, item, False) if isinstance(item, Tensor) else item
        assert picture is not None
        return picture

    def box(self, spot: Spot) -> Box:
        """A square around a spot, within both the image and the part that the model saw."""
        width, height = size = self.inputs.size(spot.row)
        left, top, right, bottom = (
            (0, 0, width, height)
            if self.inputs.tensor_shape
            else self._backbone.preprocessing.crop_box(size)
        )
        side = _CROP * min(right - left, bottom - top)

        def span(low: float, high: float, share: float, limit: int) -> tuple[int, int]:
            middle, low, high = low + share * (high - low), max(low, 0), min(high, limit)
            start = math.floor(max(min(middle - side / 2, high - side), low))
            return start, min(start + math.ceil(side), limit)

        (x0, x1), (y0, y1) = span(left, right, spot.x, width), span(top, bottom, spot.y, height)
        return x0, y0, x1, y1

    def crop(self, spot: Spot) -> Image.Image:
        crop = self._picture(spot.row).crop(self.box(spot)).convert("RGB")
        scale = min(max(max(crop.size), _LEAST_SHOWN), _MOST_SHOWN) / max(crop.size)
        return crop.resize((math.ceil(crop.width * scale), math.ceil(crop.height * scale)))

    def packed(self, rows: Iterable[int]) -> dict[str, Tensor]:
        """Some rows, as the tensors that `KeptImages` takes."""
        if isinstance(self.inputs, KeptImages):
            return self.inputs.tensors
        preprocessing, kept = self._backbone.preprocessing, sorted(set(rows))
        side = max(preprocessing.input_size[1:]) / preprocessing.crop_pct
        files, facts = [], []
        for row in kept:
            item = self.inputs[row]
            if isinstance(item, Tensor):
                low, high = float(item.min()), float(item.max())
                pixels = (item.flatten(0, 1).float().cpu() - low) * 255 / max(high - low, 1e-12)
                picture = Image.fromarray(pixels.round().to(torch.uint8).numpy())
                facts.append((low, high))
            else:
                scale = min(side / min(item.size), 1)
                picture = item.resize(
                    (math.ceil(item.width * scale), math.ceil(item.height * scale))
                )
                facts.append(item.size)
            is_small = picture.width * picture.height * len(picture.getbands()) <= _MOST_LOSSLESS
            picture.save(buffer := io.BytesIO(), "PNG" if is_small else "JPEG", quality=92)
            files.append(buffer.getvalue())
        return {
            "rows": torch.tensor(kept, dtype=torch.long),
            "ends": torch.tensor([len(file) for file in files], dtype=torch.long).cumsum(0),
            "facts": torch.tensor(facts, dtype=torch.float32).view(-1, 2),
            "bytes": torch.from_numpy(np.frombuffer(b"".join(files), np.uint8).copy()),
        }


class KeptImages(Inputs):
    """The rows that a saved audit holds, under their old numbers and at their old sizes.

    Args:
        tensors: ``rows``; their compressed files end to end, in ``bytes``, and where each ``ends``;
            and ``facts``: each picture's width and height, or each tensor's least and most value.
    """

    def __init__(
        self, tensors: dict[str, Tensor], count: int, tensor_shape: tuple[int, ...] | None
    ) -> None:
        self.tensors, self._count, self.tensor_shape = tensors, count, tensor_shape
        self._positions = {row: at for at, row in enumerate(tensors["rows"].tolist())}

    def __len__(self) -> int:
        return self._count

    def _file(self, row: int) -> Tensor:
        at, ends = self._positions[row], self.tensors["ends"]
        return self.tensors["bytes"][ends[at - 1] if at else 0 : ends[at]]

    def size(self, row: int) -> tuple[int, int]:
        if self.tensor_shape is not None:
            return self.tensor_shape[-1], self.tensor_shape[-2]
        width, height = self.tensors["facts"][self._positions[row]].long().tolist()
        return width, height

    def __getitem__(self, row: int) -> Item:
        picture = Image.open(io.BytesIO(self._file(row).numpy().tobytes()), formats=["PNG", "JPEG"])
        first, second = self.tensors["facts"][self._positions[row]].tolist()
        if self.tensor_shape is None:
            return picture.resize((int(first), int(second)))
        pixels = torch.tensor(np.asarray(picture)).view(self.tensor_shape)
        return pixels * ((second - first) / 255) + first

    def stamp(self, row: int) -> bytes:
        return digest("kept", self._file(row))
