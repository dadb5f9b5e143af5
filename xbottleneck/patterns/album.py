"""An audit's images: cutting crops from them, and keeping a few of them in a saved audit."""

import io
import math
from collections.abc import Iterable
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.decoding import DECODED
from xbottleneck.backbone.preprocessing import Box as InputBox
from xbottleneck.data.inputs import Inputs, Item, as_tensor, digest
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
        self._boxes: dict[int, InputBox | None] = {}
        if isinstance(inputs, KeptImages) and "boxes" in inputs.tensors:
            pairs = zip(*(inputs.tensors[n].tolist() for n in ("rows", "boxes")), strict=True)
            self._boxes = {row: None if math.isnan(box[0]) else tuple(box) for row, box in pairs}

    def __deepcopy__(self, memo: object) -> "Album":
        return self

    def available(self) -> Tensor:
        """The rows that can be read: all of them, or those that a saved audit kept."""
        is_kept = isinstance(self.inputs, KeptImages)
        return self.inputs.tensors["rows"] if is_kept else torch.arange(len(self.inputs))  # type: ignore[attr-defined]

    def _input_box(self, row: int) -> InputBox | None:
        if row not in self._boxes:
            self._boxes[row] = self.inputs.input_box(row, self._backbone.preprocessing)
        return self._boxes[row]

    def _picture(self, row: int) -> Image.Image:
        """The image; or the model's input, if that does not lie square on the image."""
        item = self.inputs[row]
        if isinstance(item, Tensor) or self._input_box(row) is None:
            x = as_tensor(item, self._backbone.preprocessing)
            return cast(Image.Image, as_picture(self._backbone, x, x is not item))
        return item

    def box(self, spot: Spot) -> Box:
        """A square around a spot, within both the image and the part that the model saw."""
        seen = self._input_box(spot.row)
        width, height = self.inputs.size(spot.row) if seen else self._picture(spot.row).size
        left, top, right, bottom = seen or (0, 0, width, height)
        side = _CROP * min(abs(right - left), abs(bottom - top))

        def span(first: float, last: float, share: float, limit: int) -> tuple[int, int]:
            low, high = max(min(first, last), 0), min(max(first, last), limit)
            start = math.floor(
                max(min(first + share * (last - first) - side / 2, high - side), low)
            )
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
        kept, longest = sorted(set(rows)), max(self.inputs.shape(self._backbone.preprocessing)[1:])
        files, facts = [], []
        for row in kept:
            item = self.inputs[row]
            if isinstance(item, Tensor):
                low, high = float(item.min()), float(item.max())
                pixels = (item.flatten(0, 1).float().cpu() - low) * 255 / max(high - low, 1e-12)
                picture = Image.fromarray(pixels.round().to(torch.uint8).numpy())
                facts.append((low, high))
            else:
                left, top, right, bottom = self._input_box(row) or (0, 0, *item.size)
                scale = min(longest / min(abs(right - left), abs(bottom - top)), 1)
                picture = (item.convert("L") if item.mode == "F" else item).resize(
                    (math.ceil(item.width * scale), math.ceil(item.height * scale))
                )
                facts.append(item.size)
            is_small = picture.width * picture.height * len(picture.getbands()) <= _MOST_LOSSLESS
            picture.save(buffer := io.BytesIO(), "PNG" if is_small else "JPEG", quality=92)
            files.append(buffer.getvalue())
        boxes = [self._input_box(row) or (math.nan,) * 4 for row in kept]
        return {
            "rows": torch.tensor(kept, dtype=torch.long),
            "ends": torch.tensor([len(file) for file in files], dtype=torch.long).cumsum(0),
            "facts": torch.tensor(facts, dtype=torch.float32).view(-1, 2),
            "boxes": torch.tensor(boxes, dtype=torch.float64).view(-1, 4),
            "bytes": torch.from_numpy(np.frombuffer(b"".join(files), np.uint8).copy()),
        }


class KeptImages(Inputs):
    """The rows that a saved audit holds, under their old numbers and at their old sizes.

    Args:
        tensors: ``rows``; their compressed files end to end, in ``bytes``, and where each ``ends``;
            and ``facts``: each picture's width and height, or each tensor's least and most value.
            From format 4 on, ``boxes`` says where the model's input lay on each.
        bit_depth: That of the originals, if the model's own transform is to be given them so.
    """

    def __init__(
        self,
        tensors: dict[str, Tensor],
        count: int,
        tensor_shape: tuple[int, ...] | None,
        bit_depth: int | None = None,
    ) -> None:
        self._bit_depth = bit_depth or 8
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
            if picture.mode == "L" and self._bit_depth > 8:
                deep = picture.convert("F").resize((int(first), int(second)))
                deep.info[DECODED] = self._bit_depth
                return deep
            return picture.resize((int(first), int(second)))
        pixels = torch.tensor(np.asarray(picture)).view(self.tensor_shape)
        return pixels * ((second - first) / 255) + first

    def stamp(self, row: int) -> bytes:
        return digest("kept", self._file(row))
