"""Running the user's own transform or a library's processor, and measuring what it does."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from xbottleneck.base.devices import CPU
from xbottleneck.base.errors import DataError, UsageError, XBottleneckError, first_line
from xbottleneck.base.seeding import random_state, seeded
from xbottleneck.base.text import shape_text
from xbottleneck.models.preprocessing import (
    DECODED,
    Box,
    Preprocessing,
    crop_share,
    swap_red_and_blue,
)

_CONTRACT = "It must take one PIL image, and return a channels×height×width tensor."
# Two resizes differ only by rounding if their mean error is under this many standard deviations.
_NEAR = 0.05

# The side of a square mark, as a fraction of the image's shorter side.
_MARK = 0.06
# How many input pixels a mark may lie from where a plain crop and resize would put it.
_MOST_ERROR = 1.5


class Colours(NamedTuple):
    """Channel i of the input is (channel ``sources[i]`` of the image − mean[i]) / std[i]."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    sources: list[int]

    @property
    def channel_order(self) -> str:
        return "bgr" if self.sources == [2, 1, 0] else "rgb"


def is_processor(given: object) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(given).__mro__)


class Transform:
    """The user's own transform, with the interface of `Preprocessing`.

    Args:
        function: A callable from a PIL image to a tensor, or a transformers processor.
        mode: The mode of the images that it is given: ``"RGB"`` or ``"L"``.
        side: The side of the square image on which ``input_size`` is measured.
    """

    def __init__(self, function: Callable[..., Any], mode: str = "RGB", side: int = 224) -> None:
        if is_processor(function):
            function = getattr(function, "image_processor", function)
        self.function, self.mode, self.side = function, mode, side

    def __deepcopy__(self, memo: object) -> "Transform":
        return self

    def __repr__(self) -> str:
        """Cached features are keyed by this text, so it includes a hash of the behaviour."""
        state = hashlib.sha256(b"".join(x.numpy().tobytes() for x in self.samples))
        if code := getattr(self.function, "__code__", None):
            constants = [one for one in code.co_consts if isinstance(one, int | float | str)]
            state.update(code.co_code + repr(constants).encode())
        return f"Transform({self.name}, {state.hexdigest()[:32]})"

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, image: Image.Image) -> Tensor:
        depth = image.info.get(DECODED, 8)
        if image.mode == "F" and self._takes_16_bits:
            values = np.rint(np.asarray(image).clip(0, 255) * ((2**depth - 1) / 255))
            return self._run(Image.fromarray(values.astype(np.uint16)))
        return self._run(image.convert(self.mode))

    def _run(self, image: Image.Image) -> Tensor:
        try:
            if is_processor(self.function):
                x = self.function(image, return_tensors="pt")["pixel_values"][0]
            else:
                x = self.function(image)
        except XBottleneckError:
            raise
        except Exception as error:
            raise DataError(
                f"The transform {self.name} failed on an image of {shape_text(image.size)} "
                f"({type(error).__name__}: {first_line(error)}). {_CONTRACT}"
            ) from error
        x = torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x
        if not isinstance(x, Tensor) or x.ndim != 3:
            is_tensor = isinstance(x, Tensor)
            got = f"a tensor of {shape_text(x.shape)}" if is_tensor else f"a {type(x).__name__}"
            raise UsageError(f"The transform {self.name} gives {got}. {_CONTRACT}")
        return x.detach().as_subclass(Tensor).to("cpu", torch.float32)

    def locate(self, image: Image.Image) -> Box | None:
        """Return the input's left, top, right and bottom on the image, or None if it is warped.

        The marks are drawn on the image itself, since a crop may depend on the content. In a
        mirrored input, left is greater than right. A rotation counts as a warp.
        """
        (width, height), short = image.size, min(image.size)
        near = itertools.product((-0.2 * short, 0.2 * short), repeat=2)
        central = [(width / 2 + x, height / 2 + y) for x, y in near]
        shares = np.linspace(0.08, 0.92, 7)
        everywhere = list(itertools.product(shares * width, shares * height))
        return _from_marks(self, image, central) or _from_marks(self, image, everywhere)

    @cached_property
    def input_size(self) -> tuple[int, int, int]:
        channels, height, width = self(probe_images()[0].resize((self.side, self.side))).shape
        return channels, height, width

    @cached_property
    def samples(self) -> list[Tensor]:
        """The transform's output for each of the `probe_images`."""
        return [self(image) for image in probe_images()]

    @property
    def has_one_size(self) -> bool:
        return all(x.shape == self.input_size for x in self.samples)

    def require_repeatable(self) -> None:
        """Refuse a random transform. Even a rare random step draws a number, which is detected."""
        with seeded(0):
            before = random_state(CPU)
            again = [self(image) for image in probe_images()]
            after = random_state(CPU)
        has_drawn = not torch.equal(before.pop("torch"), after.pop("torch")) or before != after
        if has_drawn or not all(map(is_close, again, self.samples)):
            raise UsageError(
                f"The transform {self.name} is random, so predictions would not be repeatable. "
                "Pass your evaluation transform, not your training transform."
            )

    @cached_property
    def _takes_16_bits(self) -> bool:
        """Whether the transform is written for 16-bit images. torchvision's clip them or fail."""
        values = np.asarray(probe_images()[0].convert("L")).astype(np.uint16) * 2 + 256
        try:
            x = self._run(Image.fromarray(values))
        except XBottleneckError:
            return False
        is_clipped = bool((x == x[:, :1, :1]).all())
        is_raw = float(x.max()) > 255
        return x.shape == self.samples[0].shape and not (is_clipped or is_raw)

    @cached_property
    def colours(self) -> Colours | None:
        """The normalisation, or None unless it is the same scale and shift for every image."""

        def centre(*colour: int) -> Tensor:
            x = self(Image.new("RGB", (self.side, self.side), colour))
            return x[:, x.shape[1] // 2, x.shape[2] // 2].double()

        try:
            dark, middle, light = (centre(level, level, level) for level in (51, 102, 204))
            effects = torch.stack([centre(*row) for row in (51 + 153 * np.eye(3, dtype=int))])
        except XBottleneckError:  # a transform that crops to the subject finds none
            return None
        std = 0.6 / (light - dark)
        mean = 0.2 - dark * std
        if not (std.gt(0).all() and ((middle * std + mean - 0.4).abs() < 0.002).all()):
            return None
        means, stds = (tuple(round(value, 6) + 0.0 for value in n.tolist()) for n in (mean, std))
        return Colours(means, stds, (effects - dark).argmax(0).tolist())

    @property
    def channel_order(self) -> str:
        return self.colours.channel_order if self.colours else "rgb"

    def restore(self, x: Tensor) -> Tensor | None:
        """Undo the normalisation of a C×H×W tensor. Return None if that is not possible."""
        if self.colours is None or len(x) != len(self.colours.mean):
            return None
        mean, std = (torch.tensor(values)[:, None, None] for values in self.colours[:2])
        order = np.argsort(self.colours.sources, kind="stable").tolist()
        return (x.float().cpu() * std + mean)[order]

    @cached_property
    def nearest(self) -> Preprocessing | None:
        """The `Preprocessing` that is equivalent up to rounding, or None if there is none."""
        image, colours = probe_images()[0], self.colours
        box = self.locate(image) if colours and self.has_one_size else None
        if colours is None or box is None or self.input_size[0] not in (1, 3):
            return None
        _, height, width = self.input_size
        shares = abs(box[2] - box[0]) / image.width, abs(box[3] - box[1]) / image.height
        # The measured box is approximate, so the neighbouring whole sizes are tried too.
        sizes = itertools.product(zip((width, height), shares, strict=True), (-1, 0, 1))
        crops = {crop_share(side, max(round(side / share) + by, 1)) for (side, share), by in sizes}
        statistics, order = (colours.mean, colours.std), self.channel_order
        candidates = [
            Preprocessing(self.input_size, *statistics, crop, mode, interpolation, order)
            for crop in sorted(crop for crop in crops if 0.05 <= crop <= 4)
            for mode in ("squash", "center", "border")
            for interpolation in ("bilinear", "bicubic", "nearest", "lanczos")
        ]

        def error(plain: Preprocessing) -> float:
            return float((plain(image) - self.samples[0]).abs().mean() / self.samples[0].std())

        best = min(candidates, key=error, default=None)
        return best if best and error(best) < _NEAR else None

    def swapped(self) -> "Preprocessing | Transform":
        """Return a version with red and blue exchanged, as a `Preprocessing` if possible."""
        if self.nearest is not None and self.input_size[0] == 3:
            return self.nearest.swapped()
        return Transform(lambda image: self(swap_red_and_blue(image)), "RGB", self.side)

    def updated(self, changes: Mapping[str, Any]) -> "Preprocessing | Transform":
        """Apply changes to the equivalent `Preprocessing`, since a callable cannot be edited."""
        if dict(changes) in ({}, {"input_size": self.input_size}):
            return self
        if self.nearest is None:
            raise UsageError(
                f"{self.name} does more than resize, crop and normalise, so {', '.join(changes)} "
                "cannot be overridden. Change the processor or transform itself, and "
                "pass it as preprocessing=."
            )
        return self.nearest.updated(changes)


Pipeline = Preprocessing | Transform


def does_as(first: Pipeline, second: Pipeline) -> bool:
    """Whether two pipelines give the same tensor for every probe image."""
    return first is second or all(is_close(first(one), second(one)) for one in probe_images())


def is_close(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal up to float32 rounding."""
    return first.shape == second.shape and torch.allclose(first, second, 1e-5, 2e-5, True)


@cache
def probe_images() -> list[Image.Image]:
    """Return images that tell transforms apart: wide, tall, small, large, grey, dim and framed."""
    noise = np.random.RandomState(0).randint(0, 256, (9, 12, 3), dtype=np.uint8)
    wide = Image.fromarray(noise).resize((400, 300), Image.Resampling.BICUBIC)
    return [
        wide,
        wide.transpose(Image.Transpose.TRANSPOSE).resize((277, 431)),
        wide.resize((48, 40)),
        wide.resize((1100, 1100)).convert("L"),
        wide.point(lambda value: 60 + value // 4),
        ImageOps.expand(wide, (70, 20, 10, 50), "black"),
        ImageOps.expand(wide, (10, 50, 70, 20), "white"),
    ]


def _from_marks(
    transform: Transform, image: Image.Image, places: Sequence[tuple[float, float]]
) -> Box | None:
    side = max(round(_MARK * min(image.size)), 1)
    corners = [(round(x - side / 2), round(y - side / 2)) for x, y in places]
    # Stay within the image's range of values, in case the transform stretches the contrast.
    low, high = np.quantile(np.asarray(image.convert("L")), [0, 1])
    low, high = (low, high) if high - low >= 32 else (0, 255)
    dark, light = (
        Image.new("L", (side, side), round(low + share * (high - low))) for share in (0.3, 0.7)
    )
    marked = image.copy()
    for corner in corners:
        marked.paste(dark, corner)
    before, pairs = transform(marked), []
    for corner in corners:
        marked.paste(light, corner)
        after = transform(marked)
        marked.paste(dark, corner)
        if after.shape == before.shape and (seen := _centre((after - before).abs().sum(0).numpy())):
            pairs.append((seen, np.add(corner, side / 2)))
    if len(pairs) < 4:
        return None
    on_input, on_image = (np.array(part) for part in zip(*pairs, strict=True))
    edges = []
    for axis, length in enumerate((before.shape[2], before.shape[1])):
        if min(np.ptp(on_image[:, axis]), np.ptp(on_input[:, axis])) < 1:
            return None
        scale, shift = np.polyfit(on_image[:, axis], on_input[:, axis], 1)
        if np.abs(scale * on_image[:, axis] + shift - on_input[:, axis]).max() > _MOST_ERROR:
            return None
        edges.append([round(float((end - shift) / scale), 2) + 0.0 for end in (0, length)])
    (left, right), (top, bottom) = edges
    return left, top, right, bottom


def _centre(change: np.ndarray) -> tuple[float, float] | None:
    """Locate a mark's x and y in an H×W difference. Return None if it is absent or cut off."""
    # A transform that standardises each image changes every pixel a little.
    weights = np.where(change > 0.1 * change.max(), change, 0)
    if not weights.sum() > 0 or weights[[0, -1]].any() or weights[:, [0, -1]].any():
        return None
    x, y = (
        float(np.average(np.arange(len(totals)) + 0.5, weights=totals))
        for totals in (weights.sum(0), weights.sum(1))
    )
    return x, y
