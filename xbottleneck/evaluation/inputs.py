"""What `explain` is given: one input, or a folder or a list that it goes through in batches."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from PIL import Image
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.preprocessing import Box
from xbottleneck.backbone.probing import same_output
from xbottleneck.base import parallel
from xbottleneck.base.checks import check_count
from xbottleneck.base.choices import ChoiceLike
from xbottleneck.base.devices import moved
from xbottleneck.base.errors import DataError, UsageError, itemize
from xbottleneck.base.names import printable
from xbottleneck.data.images import SUFFIXES, check_images, list_images
from xbottleneck.data.inputs import as_batch, as_item, as_tensor
from xbottleneck.data.pictures import as_picture, crop_box, one_input
from xbottleneck.data.reading import RowList, read_batches
from xbottleneck.data.runner import run

T = TypeVar("T")


@dataclass(frozen=True)
class ExplainOptions:
    """The options of the ``explain`` command. A method refuses those that it has no use for.

    Attributes:
        corrections: As typed: ``CONCEPT=VALUE``.
        maps: Whether the result will be drawn.
        label: Which of many labels to explain.
    """

    corrections: Sequence[str]
    policy: ChoiceLike
    maps: bool
    label: str | None
    rival: str | None
    batch_size: int
    device: str


@dataclass(frozen=True, eq=False)
class Input:
    """One input. It holds no pixels but those of the caller's own ``source``."""

    source: Any
    backbone: Backbone
    crop_box: Box | None

    @classmethod
    def open(cls, source: Any, backbone: Backbone) -> tuple[Self, Tensor]:
        """The input, and itself as a batch of one for the model."""
        x, box = _read(source, backbone)
        return cls(source, backbone, box), _for_model(x, backbone)

    @property
    def name(self) -> str:
        """For messages."""
        return printable(self.source) if _is_path(self.source) else "this input"

    def reopen(self) -> Tensor:
        return self.open(self.source, self.backbone)[1]

    def picture(self, x: Tensor | None = None) -> Image.Image | None:
        x = self.reopen() if x is None else x
        return as_picture(self.backbone, x[0], from_pixels=not isinstance(self.source, Tensor))


def require_unchanged(now: Tensor, before: Tensor) -> None:
    """Maps that are made late must still be of the answer that they stand beside."""
    # Loose enough for the rounding of another batch size, in half precision.
    if not same_output(now.float().cpu(), before.float().cpu(), 0.05):
        raise UsageError(
            "The model or the image has changed since explain was called, so this map would be of "
            "another answer. Call explain again."
        )


def is_many(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        # Unlike Path.is_dir, this takes "" for no folder, and does not raise on a long name.
        return os.path.isdir(os.path.expanduser(source))  # noqa: PTH111, PTH112
    return isinstance(source, Sequence | Iterator) and not isinstance(source, bytes)


def listed(source: Any, progress: bool) -> tuple[list[str], list[Any]]:
    """The name and the source of each input. Broken files are refused now, not hours later."""
    named: list[tuple[str, Any]] = []
    for at, one in enumerate([source] if _is_path(source) else source):
        if not _is_path(one):
            named.append((f"input {at}", one))
        elif is_many(one):
            within = Path() if one is source else Path(one)
            named += [((within / name).as_posix(), path) for name, path in _images_in(one)]
        else:
            named.append((str(one), Path(one).expanduser().absolute()))
    if not named:
        raise DataError("The list to explain is empty.")
    names, sources = [name for name, _ in named], [one for _, one in named]
    if broken := check_images(list(filter(_is_path, sources)), progress).broken:
        raise DataError(f"Some images are missing or broken. Mend or remove them:{itemize(broken)}")
    return names, sources


def _images_in(given: str | os.PathLike[str]) -> list[tuple[Path, Path]]:
    folder = Path(given).expanduser().absolute()
    if not (files := list_images(folder)):
        suffixes = " ".join(sorted(SUFFIXES))
        raise DataError(f"There are no images under {folder}. These suffixes count: {suffixes}")
    return [(path.relative_to(folder), path) for path in files]


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _read(source: Any, backbone: Backbone) -> tuple[Tensor, Box | None]:
    item = as_item(source, backbone)
    x = one_input(as_tensor(item, backbone.preprocessing), backbone.input_shape)
    return x, crop_box(backbone, item, x)


def _for_model(x: Tensor, backbone: Backbone) -> Tensor:
    with torch.inference_mode(False):
        return backbone.accept(moved(x, backbone.device)).detach().clone()


def each_batch(
    work: Callable[[Tensor, list[Input], Tensor], list[T]],
    sources: Sequence[Any],
    backbone: Backbone,
    size: int,
    progress: bool,
) -> list[T]:
    """``work(positions, inputs, x)`` gives a result for each input of a batch."""

    def on_device(rows: Tensor, batch: list[tuple[Tensor, Box | None]]) -> list[T]:
        inputs = [
            Input(sources[at], backbone, box) for at, (_, box) in zip(rows, batch, strict=True)
        ]
        return work(
            rows, inputs, _for_model(as_batch([x[0] for x, _ in batch], backbone), backbone)
        )

    def load(batches: Sequence[RowList]) -> Iterator[Any]:
        workers = None if all(map(_is_path, sources)) else 0
        return read_batches(
            lambda at: _read(sources[at], backbone), lambda _, items: list(items), batches, workers
        )

    size = check_count("batch_size", size)
    title = "Explaining images" if progress and parallel.rank() == 0 else None
    with parallel.alone():  # the results hold this process's own model
        batches = run(on_device, load, torch.arange(len(sources)), size, title)
        return [result for batch in batches for result in batch]
